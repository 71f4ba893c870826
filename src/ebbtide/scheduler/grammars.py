"""Gives each draw of a step the mask of its request's grammar, within the step's allowance of time.

The cheapest requests are served first, and a sequence whose mask is not ready sits the step out. A
mask cannot be interrupted, so a grammar of which one would take the whole allowance is followed on
another thread. A mask depends on its own text alone, so none of this changes an answer.

Where steps overlap, a step is planned before the last one's tokens are known. The masks that follow
from those are made while its forward pass runs, and only its sampler waits for them.
"""

import math
import time
from collections import deque
from collections.abc import Mapping
from concurrent import futures
from typing import NamedTuple

import numpy as np

from ebbtide.request import GRAMMAR_FAILURE, Vocabulary
from ebbtide.scheduler.batch import SchedulerOutput
from ebbtide.scheduler.masks import ChoiceOutput, RequestMasks
from ebbtide.scheduler.sequence import Request
from ebbtide.scheduler.slots import SlotTable
from ebbtide.structured.compiler import Compiler
from ebbtide.structured.errors import GrammarError
from ebbtide.structured.matcher import TokenRules
from ebbtide.types.arrays import Int32Array
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.step import NO_MASK, PENDING_TOKEN, TokenMasks

_WAIT_SECONDS = 0.002  # for another thread, when there is nothing to run; commands wait as long
# The allowance is this share of the model's time for a step, in CPU time of the step's thread.
_ALLOWANCE_SHARE = 0.5
_LEAST_ALLOWANCE_SECONDS = 0.001
# The other thread takes a core from the model. While steps run, it rests this many times as long
# as it has worked.
_REST_PER_WORK = 3


class _MaskJob(NamedTuple):
    """What the other thread is working on."""

    follower: RequestMasks
    masks: "futures.Future[dict[int, Int32Array]]"
    start: float


class Grammars:
    def __init__(self, open_requests: Mapping[int, Request], vocab_size: int) -> None:
        """`open_requests` is a live view, by id."""
        self.vocabulary: Vocabulary | None = None
        # While this is empty, nothing here need be called.
        self.followers: dict[int, RequestMasks] = {}
        self.failures: dict[int, str] = {}  # requests that the scheduler is to end, and why
        self._open_requests = open_requests
        self._vocab_size = vocab_size
        self._compiler: Compiler | None = None
        self._compiling: dict[int, RequestMasks] = {}  # some of those
        self._lane = futures.ThreadPoolExecutor(1, "ebbtide-masks")
        self._job: _MaskJob | None = None
        self._rests_until = 0.0
        self._holds_any = False
        self._late_slots: set[int] = set()  # whose masks follow the step that is being planned
        self._late_draws: list[tuple[RequestMasks, int]] = []  # with the index among its draws
        # The shorter of the last two counts, so that one long prompt does not raise the allowance.
        self._step_seconds = deque([0.0], maxlen=2)
        self._step_start: float | None = None
        self._allowance = self._seconds_left = 0.0

    def add(self, request: Request) -> None:
        """The request comes out of `take_compiled` when it may be queued."""
        source, vocabulary = request.source, self.vocabulary
        assert source.grammar is not None
        if vocabulary is None or source.beam or not (source.grammar.lark and source.eos_token_ids):
            raise InvalidRequestError(
                "a grammar needs a trial, a tokenizer and an end token, and takes no beams.",
                "structured_outputs",
            )
        if self._compiler is None:
            self._compiler = Compiler(vocabulary, self._vocab_size, source.eos_token_ids[0])
        rules = TokenRules(source, vocabulary, self._vocab_size)
        follower = RequestMasks(request, source.grammar, self._compiler, rules)
        self.followers[source.request_id] = self._compiling[source.request_id] = follower

    def take_compiled(self) -> list[Request]:
        self._forget_closed()
        done = [key for key, each in self._compiling.items() if each.compiled.start.done()]
        ready = []
        for follower in map(self._compiling.pop, done):
            if error := follower.compiled.start.exception():
                self._fail(follower, error)
            else:
                ready.append(follower.request)
        return ready

    def wait_for_threads(self) -> bool:
        """Waits briefly. Returns whether any request is waiting for its grammar or a mask."""
        self._rests_until = 0.0  # nothing runs that the other thread could slow down
        pending = {follower.compiled.start for follower in self._compiling.values()}
        if self._job is not None:
            futures.wait([self._job.masks], _WAIT_SECONDS)
        elif pending and not self._holds_any:
            futures.wait(pending, _WAIT_SECONDS, futures.FIRST_COMPLETED)
        return bool(pending) or self._holds_any

    def trim(self) -> None:
        self._forget_closed()
        if self._compiler is not None:
            self._compiler.forget_unused()

    def drop_compiler(self) -> None:
        """Gives back the trees of the vocabulary, unless a request has a grammar."""
        self._forget_closed()
        if not self.followers:
            self._compiler = None

    def begin_step(self) -> None:
        """Renews the allowance, and takes in what the other thread has made."""
        self._late_slots.clear()
        share = _ALLOWANCE_SHARE * min(self._step_seconds)
        self._allowance = self._seconds_left = max(_LEAST_ALLOWANCE_SECONDS, share)
        if (job := self._job) is None or not job.masks.done():
            return
        self._job, now = None, time.perf_counter()
        if self._rests_until:
            self._rests_until = now + _REST_PER_WORK * (now - job.start)
        if error := job.masks.exception():
            self._fail(job.follower, error)
        else:
            job.follower.ready |= job.masks.result()

    def end_step(self, plan_follows: bool) -> None:
        """A step that is already submitted is timed from here."""
        if self._step_start is not None:
            now = time.perf_counter()
            self._step_seconds.append(now - self._step_start)
            self._step_start = now if plan_follows else None

    def prepare(self, table: SlotTable, slots: Int32Array) -> list[int]:
        """Makes what masks it has time for. Returns the slots that may not draw in this step.

        For a mask that depends on a pending token, it only sets the time aside.
        """
        wanted = self._wanted(table, slots)

        def turn(follower: RequestMasks) -> float:
            """Waiting brings a costly request forward, so none starves."""
            seconds = follower.compiled.mask_seconds * len(wanted[follower])
            return seconds / (1 + follower.steps_waited)

        until = time.thread_time() + self._seconds_left
        held = []
        for follower in sorted(wanted, key=turn):
            late = {slot: text for slot, text in wanted[follower].items() if _is_pending(text)}
            texts = [text for slot, text in wanted[follower].items() if slot not in late]
            texts.sort(key=lambda text: len(text.output))
            follower.steps_waited += 1
            if self._is_quick(follower) and (seconds := until - time.thread_time()) > 0:
                if texts:
                    follower.ready |= follower.make(texts, seconds, is_apart=False)
                follower.steps_waited = 0
            elif texts and self._needs_lane(follower) and self._is_lane_free():
                self._hand_over(follower, texts)
                follower.steps_waited = 0
            for slot in late:
                cost = follower.compiled.mask_seconds
                if self._is_quick(follower) and time.thread_time() + cost < until:
                    until -= cost
                    self._late_slots.add(slot)
            ready = follower.ready
            held += [slot for slot, text in wanted[follower].items() if text.choice not in ready]
        self._seconds_left = until - time.thread_time()
        held = [slot for slot in held if slot not in self._late_slots]
        self._holds_any = bool(held)
        return held

    def add_masks(self, plan: SchedulerOutput, table: SlotTable) -> None:
        """Cuts the plan's drafts where the grammar or the allowance does."""
        slots = plan.draw_slots
        of_output = np.full(len(plan.batch.output_rows), NO_MASK, np.int32)
        masks: list[Int32Array] = []
        first_masks: dict[RequestMasks, int] = {}  # choices that branch off here share one
        until = time.thread_time() + self._seconds_left
        self._late_draws = []
        columns = (table.request_ids[slots], table.choices[slots], plan.draw_rows)
        draws = list(zip(*(column.tolist() for column in columns), strict=True))
        for index, (request_id, choice, row) in enumerate(draws):
            if (follower := self.followers.get(request_id)) is None:
                continue
            if self._late_slots and slots[index] in self._late_slots:
                self._late_draws.append((follower, index))
                continue
            if follower in first_masks:
                of_output[row] = first_masks[follower]
                continue
            if not follower.request.started:
                first_masks[follower], choice = len(masks), 0
            own = [follower.ready.pop(choice)]
            if plan.num_drafts is not None and (count := plan.num_drafts[index]):
                if self._is_quick(follower):
                    drafts = table.tables.tokens[slots[index], plan.draw_positions[index] :][:count]
                    own += follower.after_drafts(choice, own[0], drafts.tolist(), until)
                plan.num_drafts[index] = len(own) - 1
            of_output[row : row + len(own)] = range(len(masks), len(masks) + len(own))
            masks += own
        self._step_start = self._step_start or time.perf_counter()
        plan.batch.masks = TokenMasks(of_output, np.array(masks)) if masks else None
        plan.batch.masks_follow = bool(self._late_draws)

    def late_masks(self, plan: SchedulerOutput, table: SlotTable) -> TokenMasks | None:
        """All the plan's masks, now that the tokens before them are committed."""
        of_output = np.full(len(plan.batch.output_rows), NO_MASK, np.int32)
        masks: list[Int32Array] = []
        if plan.batch.masks is not None:
            of_output, masks = plan.batch.masks.of_output, list(plan.batch.masks.bits)
        for follower, index in self._late_draws:
            slot = plan.draw_slots[index]
            if (sequence := table.sequences[slot]) is None:
                continue  # that token ended it
            first, position = follower.request.prompt_len, plan.draw_positions[index]
            text = ChoiceOutput(sequence.choice, table.tables.tokens[slot, first:position])
            if (mask := self._make_now(follower, text)) is not None:
                of_output[plan.draw_rows[index]] = len(masks)
                masks.append(mask)
        self._late_draws = []
        return TokenMasks(of_output, np.array(masks)) if masks else None

    def _make_now(self, follower: RequestMasks, text: ChoiceOutput) -> Int32Array | None:
        """The row is computed, so it cannot wait for another step. None if the request fails."""
        if self._job is not None and self._job.follower.compiled is follower.compiled:
            futures.wait([self._job.masks])
        try:
            made = follower.make([text], math.inf, is_apart=False)
            return (made or follower.make([text], math.inf, is_apart=True))[text.choice]
        except GrammarError as error:
            self._fail(follower, error)
            return None

    def _wanted(
        self, table: SlotTable, slots: Int32Array
    ) -> dict[RequestMasks, dict[int, ChoiceOutput]]:
        """The choices that have no mask for their next draw, by slot."""
        slots = slots[table.num_tokens[slots] <= table.horizon[slots]]
        columns = (slots, table.request_ids[slots], table.choices[slots], table.num_tokens[slots])
        wanted: dict[RequestMasks, dict[int, ChoiceOutput]] = {}
        for slot, request_id, choice, known in np.stack(columns, axis=1).tolist():
            follower = self.followers.get(request_id)
            if (
                follower is not None
                and choice not in follower.ready
                and slot not in self._late_slots
            ):
                output = table.tables.tokens[slot, follower.request.prompt_len : known]
                wanted.setdefault(follower, {})[slot] = ChoiceOutput(choice, output)
        return wanted

    def _needs_lane(self, follower: RequestMasks) -> bool:
        return follower.has_met_error or follower.compiled.mask_seconds > self._allowance

    def _is_quick(self, follower: RequestMasks) -> bool:
        """An automaton has a lock, so the step's thread keeps off the one that the other has."""
        is_taken = self._job is not None and self._job.follower.compiled is follower.compiled
        return not is_taken and not self._needs_lane(follower)

    def _is_lane_free(self) -> bool:
        return self._job is None and time.perf_counter() >= self._rests_until

    def _hand_over(self, follower: RequestMasks, texts: list[ChoiceOutput]) -> None:
        # The slots may change hands meanwhile, and no more than these can be served in the time.
        most = 1 + int(self._allowance / max(follower.compiled.mask_seconds, 1e-6))
        copies = [ChoiceOutput(choice, output.copy()) for choice, output in texts[:most]]
        masks = self._lane.submit(follower.make, copies, self._allowance, is_apart=True)
        self._rests_until = start = time.perf_counter()
        self._job = _MaskJob(follower, masks, start)

    def _fail(self, follower: RequestMasks, error: BaseException) -> None:
        cause = " ".join(str(error).replace("<non-verbose/>", "").split())[:200]
        if cause.startswith("NoExtension"):
            cause = "no token can continue the text"
        request_id = follower.request.source.request_id
        if self.followers.get(request_id) is follower:
            self.failures.setdefault(request_id, f"{GRAMMAR_FAILURE}: {cause}")

    def _forget_closed(self) -> None:
        for request_id in self.followers.keys() - self._open_requests.keys():
            del self.followers[request_id]
            self._compiling.pop(request_id, None)
        if not self.followers:
            self._holds_any, self._step_start = False, None
            if self._job is not None and self._job.masks.done():
                self._job = None


def _is_pending(text: ChoiceOutput) -> bool:
    return len(text.output) > 0 and text.output.item(-1) == PENDING_TOKEN
