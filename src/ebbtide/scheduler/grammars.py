"""Gives each draw of a step the mask of its request's grammar, within the step's allowance of time.

The cheapest requests are served first, and a sequence whose mask is not ready sits the step out. A
mask cannot be interrupted, so a grammar of which one would take the whole allowance is followed on
another thread. A mask depends on its own text alone, so none of this changes an answer.
"""

import time
from collections import deque
from collections.abc import Mapping
from concurrent import futures
from typing import NamedTuple

import numpy as np

from ebbtide.request import GRAMMAR_FAILURE, Vocabulary
from ebbtide.scheduler.batch import SchedulerOutput
from ebbtide.scheduler.masks import ChoiceOutput, RequestMasks
from ebbtide.scheduler.running import RunningSet
from ebbtide.scheduler.sequence import Request
from ebbtide.scheduler.slots import SlotTable
from ebbtide.structured.compiler import Compiler
from ebbtide.structured.matcher import TokenRules
from ebbtide.types.arrays import Int32Array
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.step import NO_MASK, TokenMasks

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

    def end_step(self) -> None:
        if self._step_start is not None:
            self._step_seconds.append(time.perf_counter() - self._step_start)
            self._step_start = None

    def prepare(self, running: RunningSet) -> list[int]:
        """Makes what masks it has time for. Returns the slots that may not draw in this step.

        Every earlier step must be committed.
        """
        wanted = self._wanted(running)

        def turn(follower: RequestMasks) -> float:
            """Waiting brings a costly request forward, so none starves."""
            seconds = follower.compiled.mask_seconds * len(wanted[follower])
            return seconds / (1 + follower.steps_waited)

        until = time.thread_time() + self._seconds_left
        held = []
        for follower in sorted(wanted, key=turn):
            texts = sorted(wanted[follower].values(), key=lambda text: len(text.output))
            follower.steps_waited += 1
            if self._is_quick(follower) and (seconds := until - time.thread_time()) > 0:
                follower.ready |= follower.make(texts, seconds, is_apart=False)
                follower.steps_waited = 0
            elif self._needs_lane(follower) and self._is_lane_free():
                self._hand_over(follower, texts)
                follower.steps_waited = 0
            ready = follower.ready
            held += [slot for slot, text in wanted[follower].items() if text.choice not in ready]
        self._seconds_left = until - time.thread_time()
        self._holds_any = bool(held)
        return held

    def masks_for(self, plan: SchedulerOutput, table: SlotTable) -> TokenMasks | None:
        """Cuts the plan's drafts where the grammar or the allowance does."""
        slots = plan.draw_slots
        of_output = np.full(len(plan.batch.output_rows), NO_MASK, np.int32)
        masks: list[Int32Array] = []
        first_masks: dict[RequestMasks, int] = {}  # choices that branch off here share one
        until = time.thread_time() + self._seconds_left
        columns = (table.request_ids[slots], table.choices[slots], plan.draw_rows)
        draws = list(zip(*(column.tolist() for column in columns), strict=True))
        for index, (request_id, choice, row) in enumerate(draws):
            if (follower := self.followers.get(request_id)) is None:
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
        self._step_start = time.perf_counter()
        return TokenMasks(of_output, np.array(masks)) if masks else None

    def _wanted(self, running: RunningSet) -> dict[RequestMasks, dict[int, ChoiceOutput]]:
        """The running choices that have no mask for their next draw, by slot."""
        table, slots = running.slots, running.order
        slots = slots[table.num_tokens[slots] <= table.horizon[slots]]
        columns = (slots, table.request_ids[slots], table.choices[slots], table.num_tokens[slots])
        wanted: dict[RequestMasks, dict[int, ChoiceOutput]] = {}
        for slot, request_id, choice, known in np.stack(columns, axis=1).tolist():
            follower = self.followers.get(request_id)
            if follower is not None and choice not in follower.ready:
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
            self._holds_any = False
            if self._job is not None and self._job.masks.done():
                self._job = None
