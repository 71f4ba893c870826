"""Chooses each step's work, by one rule with no prefill or decode phase.

The step's budget is shared among the running sequences that are behind, and what they leave admits
waiting ones. A sequence that is refused blocks takes those of the last in rank; if it is the last
itself, it keeps what it has and sits the step out.
"""

from collections.abc import Callable

import numpy as np

from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.request import EngineRequest, ModelLimits, Vocabulary
from ebbtide.scheduler.adapters import AdapterSource
from ebbtide.scheduler.batch import BatchBuilder, Chunks, SchedulerOutput
from ebbtide.scheduler.beams import BeamSearch
from ebbtide.scheduler.budget.step_times import StepTimes
from ebbtide.scheduler.budget.timed import TimeBudget
from ebbtide.scheduler.budget.tokens import TokenBudget
from ebbtide.scheduler.commit import Committer
from ebbtide.scheduler.encoding import ImageEncoding
from ebbtide.scheduler.grammars import Grammars
from ebbtide.scheduler.images import ImageSource, SlotImages
from ebbtide.scheduler.running import Admission, RunningSet
from ebbtide.scheduler.sequence import NO_SLOT, Request, Sequence, request_seed
from ebbtide.scheduler.spec_decode.speculator import Speculator
from ebbtide.scheduler.stops import Ending, StopRules
from ebbtide.scheduler.waiting import WaitingQueue
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.step import ModelRunnerOutput, TokenMasks

# Pages are mapped for this many steps of the queued prompts, which may yet turn out to be cached.
_STEPS_MAPPED_AHEAD = 4


class Scheduler:
    def __init__(
        self,
        blocks: BlockManager,
        settings: SchedulerSettings,
        limits: ModelLimits,
        seed: int,
        speculator: Speculator | None = None,
        adapters: AdapterSource | None = None,
        step_times: StepTimes | None = None,
        images: ImageSource | None = None,
    ) -> None:
        """With `step_times`, steps keep to the settings' `target_step_seconds`."""
        self._speculator = speculator
        self._settings = settings
        self._limits = limits
        self._seed = seed
        self._num_known_tokens = limits.vocab_size
        self._rules = StopRules()
        self._by_priority = settings.scheduling_policy == "priority"
        self._waiting = WaitingQueue(self._by_priority)
        self.running = RunningSet(
            blocks,
            self._waiting,
            swaps=settings.preemption_mode == "swap",
            splits_prompts=settings.enable_chunked_prefill,
            adapters=adapters,
            images=SlotImages(images, settings.token_budget(limits.max_model_len)),
        )
        parts = self.running, self._waiting, settings, limits.max_model_len
        self.budget = TokenBudget(*parts) if step_times is None else TimeBudget(*parts, step_times)
        self._encoding = ImageEncoding(self.running, self.budget)
        self.committer = Committer(self.running, self._waiting, self._rules, limits.vocab_size)
        self.grammars = Grammars(self.committer.requests, limits.vocab_size)
        self._builder = BatchBuilder(self.running.slots.size)
        self.admitting = True
        self._num_arrivals = 0
        # Running sequences whose prompts are scored, branch, or are followed by no token.
        self._unusual: list[Sequence] = []
        self._sitting_out: Sequence | None = None  # refused blocks in this decision
        self._holds_lookahead = False
        self._must_settle = False  # a waiting sequence would displace one that is in a step
        # Steps that the last decision has reserved blocks for, and the sequences that it covers.
        self._steps_left = 0
        self._num_covered = 0

    @property
    def has_decided_steps(self) -> bool:
        """Whether the next step belongs to the last decision. Room for a newcomer ends it early."""
        num_running = len(self.running.sequences)
        has_room = num_running < self._num_covered and len(self._waiting) > 0
        return self._steps_left > 0 and num_running > 0 and not has_room

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._rules.vocabulary = self.grammars.vocabulary = vocabulary
        self._num_known_tokens = int(vocabulary.known[: self._limits.vocab_size].sum())

    def add(self, source: EngineRequest) -> None:
        prompt_len, max_tokens = len(source.prompt_token_ids), source.params.max_tokens
        context = self._limits.max_model_len
        if source.request_id in self.committer.requests:
            raise InvalidRequestError(f"request {source.request_id} is already open.")
        if max_tokens is None or not 0 < prompt_len <= context - max_tokens:
            raise InvalidRequestError(
                f"a prompt of {prompt_len:,} tokens with max_tokens {max_tokens} cannot run in a "
                f"context of {context:,}. Send a prompt and max_tokens that fit."
            )
        self.running.images.check(source)
        request = Request(
            source=source,
            arrival=self._num_arrivals,
            arrival_step=self.running.num_submitted,
            seed=request_seed(source.params.seed, self._seed, self._num_arrivals),
            prompt_len=prompt_len,
            max_len=prompt_len + max_tokens,
            stop_strings=self._rules.encode_strings(source),
            num_scored_tokens=None if source.params.prompt_logprobs is None else 0,
        )
        if source.beam is not None:
            request.search = BeamSearch(
                source, source.beam, self._rules, request.stop_strings, self._num_known_tokens
            )
        if source.grammar is None:
            self._enqueue(request)
        else:
            self.grammars.add(request)
        self._num_arrivals += 1
        self.committer.open(request)

    def abort(self, request_id: int, ending: Ending) -> None:
        request = self.committer.requests.get(request_id)
        if request is not None:
            self.committer.report_end(request, ending, _open_choices(request))
            self.committer.close(request)

    def reset(self, ending: Ending) -> None:
        """Ends every request, even if a step was cut short. No step may be uncollected."""
        self.drop_swapped()
        for request in self.committer.requests.values():
            self.committer.report_end(request, ending, _open_choices(request))
            request.sequences.clear()
        self.committer.requests.clear()
        self._waiting.clear()
        self.running.reset()
        self._unusual, self._sitting_out, self._steps_left = [], None, 0
        self.map_ahead()

    def drop_swapped(self) -> None:
        for request in self.committer.requests.values():
            for sequence in request.sequences.values():
                self.running.drop_swapped(sequence)

    def preempt_last(self) -> bool:
        """Returns whether there was a sequence to preempt. No step may be uncollected."""
        if not self.running.sequences:
            return False
        self._steps_left = 0
        self.running.preempt(self.running.sequences[-1])
        return True

    def encode(self, settle: Callable[[], None]) -> bool:
        """Goes on with an image, before `schedule`. Returns whether it has. `settle` collects."""
        has_run = self._encoding.run(settle, self.preempt_last)
        self._end_failed(self._encoding.failures)
        return has_run

    def schedule(self) -> SchedulerOutput | None:
        """The next step, or None if nothing can run, or not until the last step is collected."""
        running, speculator = self.running, self._speculator
        if speculator is not None and speculator.holds_back and not running.is_settled:
            return None
        if self.grammars.followers:
            for request in self.grammars.take_compiled():
                self._enqueue(request)
            self.grammars.begin_step()
            self._end_failed(self.grammars.failures)
        if is_decided := self.has_decided_steps:
            self._steps_left -= 1
            chunks: Chunks | None = self._share_budget()
        else:
            chunks = self._decide()
        if self._unusual:
            self._unusual = [
                sequence
                for sequence in dict.fromkeys(self._unusual)
                if sequence.slot != NO_SLOT and not sequence.request.started
            ]
        if chunks is None or not len(chunks.slots):
            return None
        running.num_submitted += 1
        plan = self._builder.build(running.slots, chunks, running.num_submitted, self._unusual)
        if speculator is not None:
            may_draft = not is_decided and self._sitting_out is None
            spare_rows = self.budget.spare_rows(chunks) if may_draft else 0
            if speculator.extend(plan, running, self._rules, spare_rows):
                # Accepted drafts take a sequence past the blocks reserved for further steps.
                self._holds_lookahead, self._steps_left = True, 0
        if self.grammars.followers:
            self.grammars.add_masks(plan, running.slots)
        plan.batch.adapters = running.adapters.numbers_of(plan.batch.slots)
        running.images.add_inputs(plan.batch, running.slots)
        if running.blocks.has_state:
            plan.batch.states = running.blocks.plan_states(*chunks, plan.batch.counts)
        self.budget.begin_step(plan)
        return plan

    def map_ahead(self) -> None:
        """Tells the block manager what the next steps will take. Call it after `schedule`."""
        if self.running.blocks.maps_ahead:
            most = _STEPS_MAPPED_AHEAD * self._settings.token_budget(self._limits.max_model_len)
            queued = self._waiting.num_prompt_tokens if self.admitting else 0
            self.running.blocks.map_ahead(min(queued, most))

    def late_masks(self, plan: SchedulerOutput) -> TokenMasks | None:
        """For a batch whose `masks_follow`, once the step before it is committed."""
        masks = self.grammars.late_masks(plan, self.running.slots)
        self._end_failed(self.grammars.failures)
        return masks

    def commit(self, plan: SchedulerOutput, result: ModelRunnerOutput) -> None:
        self.budget.end_step(plan)
        self.grammars.end_step(self.running.num_submitted > self.running.num_collected + 1)
        if self._speculator is None:
            self.committer.commit(plan, result)
        else:
            self._speculator.commit(plan, result, self.running, self.committer)

    def _enqueue(self, request: Request) -> None:
        source = request.source
        self._steps_left = 0
        priority = source.priority if self._by_priority else 0
        self._waiting.push(self.running.new_sequence(request, 0, priority))

    def _end_failed(self, failures: dict[int, str]) -> None:
        while failures:
            request_id, cause = failures.popitem()
            self.abort(request_id, Ending("error", cause))

    def _decide(self) -> Chunks | None:
        self._steps_left = 0
        self._must_settle = False
        self.running.finish_reads()
        while (chunks := self._reserve_for_running()) is not None:
            has_changed = self.admitting and len(self._waiting) > 0 and self._admit(chunks)
            if has_changed:
                chunks = self._reserve_for_running()
            if chunks is None or self._must_settle:
                return None
            if len(chunks.slots):
                self._reserve_ahead(chunks)
                return chunks
            # Those that were displaced may have left the budget that a waiting sequence lacked.
            if not has_changed and not self._preempt_parked_beam():
                return None
        return None

    def _share_budget(self) -> Chunks:
        table, slots = self.running.slots, self.running.order
        if self._sitting_out is not None:
            slots = slots[:-1]
        speculator = self._speculator
        if speculator is not None and len(speculator.resting) and not self.running.is_settled:
            slots = slots[~np.isin(slots, speculator.resting)]
        starts = table.num_computed_tokens[slots]
        ends = np.minimum(table.num_tokens[slots], table.horizon[slots])
        if self.grammars.followers and (held := self.grammars.prepare(table, slots)):
            ends[np.isin(slots, held)] -= 1  # the last token, which draws, waits for its mask
        if images := self.running.images:
            images.limit(slots, starts, ends)
        behind = ends - starts
        if np.count_nonzero(behind) < len(behind):
            (rows,) = behind.nonzero()
            slots, starts, ends = slots[rows], starts[rows], ends[rows]
        chunks = self.budget.share(Chunks(slots, starts, ends))
        return images.align(chunks) if images else chunks

    def _reserve_for_running(self) -> Chunks | None:
        """Chunks whose blocks are reserved, or None if that takes a step to be collected first."""
        running = self.running
        self._sitting_out = None
        while True:
            chunks = self._share_budget()
            num_reserved = running.blocks.reserve_many(chunks.slots, chunks.ends)
            if num_reserved == len(chunks.slots):
                return chunks
            last = running.sequences[-1]
            if last.slot == chunks.slots[num_reserved] and not self._holds_lookahead:
                self._sitting_out = last
            elif not running.is_settled:
                return None
            elif self._holds_lookahead:
                self._roll_back_lookahead()
            else:
                self._sitting_out = None
                running.preempt(last)

    def _admit(self, chunks: Chunks) -> bool:
        """Spends what the chunks leave of the budget. Returns whether the running set changed."""
        running, waiting = self.running, self._waiting
        changed = False
        # These wait for a prefix or an adapter. Others may pass them, but a slot is left for each.
        set_aside: list[Sequence] = []
        short = (self._sitting_out, self._encoding.short)
        for sequence, budget in self.budget.offers(chunks):
            if any(each is not None and each.rank < sequence.rank for each in short):
                break
            outcome = Admission.NO_ROOM
            if running.slots_needed(sequence) + len(set_aside) <= len(running.slots.free):
                outcome = running.admit(sequence, budget)
            if outcome is Admission.DONE:
                changed = True
                self._welcome(sequence)
            elif outcome is Admission.LATER:
                waiting.remove(sequence)
                set_aside.append(sequence)
            elif outcome is Admission.NO_ROOM and not set_aside and self._can_displace(sequence):
                if not running.is_settled:
                    self._must_settle = True
                    break
                changed = True
                running.preempt(running.sequences[-1])
            else:
                break
        for sequence in set_aside:
            waiting.push(sequence)
        self._end_failed(running.adapters.failures)
        return changed

    def _can_displace(self, sequence: Sequence) -> bool:
        """Goes by the priority that was asked for: long waiting earns a turn, and no more."""
        if not self.running.sequences:
            return False
        last = self.running.sequences[-1]
        return sequence.standing < (last.priority, last.is_surplus)

    def _welcome(self, sequence: Sequence) -> None:
        request = sequence.request
        wants_no_output = request.max_len == request.prompt_len
        if wants_no_output and not self.running.slots.num_behind(sequence):
            self.committer.end_without_output(request)
        elif wants_no_output or request.num_branches > 1 or request.num_scored_tokens is not None:
            self._unusual.append(sequence)

    def _preempt_parked_beam(self) -> bool:
        """When nothing can run, beams that wait for their round make way for the rest of it."""
        if self.running.images.is_encoding:
            return False
        if self.running.is_settled and (self.admitting or self._sitting_out is not None):
            for sequence in reversed(self.running.sequences):
                if sequence.parked:
                    self.running.preempt(sequence)
                    return True
        return False

    def _reserve_ahead(self, chunks: Chunks) -> None:
        """Adds lookahead slots and room for further steps, as far as there are blocks to spare."""
        further_steps = self._settings.num_scheduler_steps - 1
        ahead = self._settings.num_lookahead_slots + further_steps
        if not ahead or self._sitting_out is not None:
            return
        table = self.running.slots
        slots, _, ends = chunks
        horizons = table.horizon[slots]
        draws = ends == table.num_tokens[slots]
        wanted = np.where(draws, np.minimum(ends + ahead, horizons), ends)
        self._holds_lookahead = True
        has_room = self.running.blocks.reserve_many(slots, wanted) == len(slots)
        if further_steps and has_room and self._are_all_decoding(chunks):
            self._steps_left = min(further_steps, int((horizons - ends).max()))
            self._num_covered = len(slots)

    def _are_all_decoding(self, chunks: Chunks) -> bool:
        """Whether the steps to come need nothing but one more position for each sequence."""
        table = self.running.slots
        slots, starts, ends = chunks
        return (
            len(slots) == len(self.running.sequences)
            and not self._unusual
            and bool(((ends - starts == 1) & (ends == table.num_tokens[slots])).all())
            and not table.is_beam[slots].any()
        )

    def _roll_back_lookahead(self) -> None:
        table, slots = self.running.slots, self.running.order
        is_decoding = table.num_tokens[slots] - table.num_computed_tokens[slots] <= 1
        self.running.blocks.rollback(slots[is_decoding])
        self._holds_lookahead = False


def _open_choices(request: Request) -> range | list[int]:
    if request.search is not None or not request.started:
        return range(request.source.params.n)
    return [sequence.choice for sequence in request.sequences.values()]
