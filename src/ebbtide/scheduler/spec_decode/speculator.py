"""Adds drafts to a planned step, and commits as many of their tokens as the model itself drew.

A draft token's row draws the token after it, exactly as a step of its own would. So a draft is
accepted up to its first token that differs from the draw at that position, and every committed
token is a draw. The KV of the rest lies past the committed positions, and is written over.
"""

import time
from collections.abc import Callable

import numpy as np

from ebbtide.scheduler.batch import SchedulerOutput
from ebbtide.scheduler.commit import Committer
from ebbtide.scheduler.running import RunningSet
from ebbtide.scheduler.sequence import NO_SLOT, Sequence
from ebbtide.scheduler.spec_decode.costs import Price, StepCosts
from ebbtide.scheduler.spec_decode.drafter import Drafter, Drafts, Opening, Outcome, Wish
from ebbtide.scheduler.stops import StopRules
from ebbtide.types.arrays import Int32Array
from ebbtide.types.drafts import DraftCounts
from ebbtide.types.step import DRAW, PENDING_TOKEN, ModelRunnerOutput

_LEAST_GAIN = 1.02
# A step with drafts cannot be planned while another runs, so the host's work is no longer hidden.
_LEAST_GAIN_OVER_OVERLAP = 1.15


class Speculator:
    """The scheduler shows it every step that it plans, and hands it every result."""

    def __init__(
        self,
        drafter: Drafter,
        max_draft: int,
        *,
        adaptive: bool = True,
        overlaps: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.drafter = drafter
        self.counts = DraftCounts.empty(max_draft)
        # The next step may not be planned until every earlier one is collected.
        self.holds_back = False
        self._adaptive = adaptive
        self._least_gain = _LEAST_GAIN_OVER_OVERLAP if overlaps else _LEAST_GAIN
        self._clock = clock
        self._costs = StepCosts()
        self._step_start = 0.0  # of the oldest uncollected step
        # The batch size and seconds of the last decode without drafts. `_costs` gets them only when
        # a price is wanted: a step leaves the CPU's caches cold, so every call after it is slow.
        self._unpriced: tuple[int, float] | None = None
        self._drafts: Drafts | None = None  # of the last step planned
        self._places = np.empty(0, np.int32)  # where their sequences are among that step's draws

    def extend(
        self, plan: SchedulerOutput, running: RunningSet, rules: StopRules, spare_rows: int
    ) -> bool:
        """Returns whether it drafts, now or in the next step, and so may hold blocks ahead."""
        for slot, sampler in plan.batch.new_samplers:
            self.drafter.seat(slot, sampler)
        is_alone = running.num_submitted == running.num_collected + 1
        self.holds_back, self._drafts = False, None
        wish = self._wish(plan, running, spare_rows, is_alone) if spare_rows > 0 else None
        if not is_alone:
            self.holds_back = wish is not None
            return self.holds_back
        if wish is not None:
            self._add_drafts(plan, running, rules, wish)
        self._step_start = self._clock()
        return wish is not None

    def commit(
        self,
        plan: SchedulerOutput,
        result: ModelRunnerOutput,
        running: RunningSet,
        committer: Committer,
    ) -> None:
        """Accepted tokens are committed in rounds, one for each sequence, like ordinary draws."""
        self._time_step(plan)
        drafts = self._drafts
        if drafts is None:
            committer.commit(plan, result)
            return
        self._drafts = None
        assert plan.num_drafts is not None
        drafts.counts = plan.num_drafts[self._places]  # a grammar may have cut them
        first_rows = plan.draw_rows[self._places]
        outcome = _compare(drafts, result.token_ids, first_rows)
        self.drafter.learn(drafts, outcome)
        self.counts.add(drafts.counts, outcome.num_accepted)
        # Looked up first, because slots change hands as sequences end.
        sequences = [running.slots.sequences[slot] for slot in drafts.slots.tolist()]
        committer.commit(plan, result)
        for depth in range(1, int(outcome.num_accepted.max()) + 1):
            deep_enough = np.flatnonzero(outcome.num_accepted >= depth).tolist()
            going_on = [index for index in deep_enough if _is_seated(sequences[index])]
            slots, positions = drafts.slots[going_on], drafts.lengths[going_on] + depth
            committer.commit_accepted(slots, positions, first_rows[going_on] + depth, result)

    def _wish(
        self, plan: SchedulerOutput, running: RunningSet, spare_rows: int, is_alone: bool
    ) -> Wish | None:
        if not _only_decodes(plan):
            return None  # beside a prompt, no row is cheap
        # Behind an uncollected step the last token is not known, and the wish is only a forecast.
        lengths = plan.draw_positions if is_alone else plan.draw_positions - 1
        if not self.drafter.may_guess(plan.draw_slots, lengths):
            return None
        price = None
        if self._adaptive and (price := self._price(len(plan.draw_slots))) is None:
            return None
        return self.drafter.wish(
            Opening(running.slots, plan.draw_slots, lengths, spare_rows, price, self._least_gain)
        )

    def _add_drafts(
        self, plan: SchedulerOutput, running: RunningSet, rules: StopRules, wish: Wish
    ) -> None:
        num_reserved = running.blocks.reserve_many(wish.slots, wish.lengths + wish.counts)
        if not num_reserved:
            return
        drafts = self.drafter.draft(Wish(*(column[:num_reserved] for column in wish)))
        if drafts is None:
            return
        table = running.slots
        columns = (drafts.slots, drafts.lengths, drafts.counts, drafts.tokens)
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for index, (slot, length, count, guesses) in enumerate(rows):
            sequence = table.sequences[slot]
            assert sequence is not None
            tokens = _before_ending(rules, sequence, length, guesses[:count])
            drafts.counts[index] = len(tokens)
            table.tables.tokens[slot, length : length + (len(tokens) or 1)] = (
                tokens or PENDING_TOKEN
            )
        place_of_slot = np.empty(table.size, np.int32)
        place_of_slot[plan.draw_slots] = np.arange(len(plan.draw_slots))
        self._drafts, self._places = drafts, place_of_slot[drafts.slots]
        self.holds_back = True
        plan.num_drafts = np.zeros(len(plan.draw_slots), np.int32)
        plan.num_drafts[self._places] = drafts.counts
        _widen(plan, 1 + plan.num_drafts)

    def _time_step(self, plan: SchedulerOutput) -> None:
        now = self._clock()
        seconds, self._step_start = now - self._step_start, now
        batch = plan.batch
        if plan.num_drafts is not None:
            self._costs.observe_decode(len(batch.slots), len(batch.output_rows), seconds)
        elif _only_decodes(plan):
            self._unpriced = len(batch.slots), seconds
        else:
            self._costs.observe_prompt(int(batch.counts.sum()), seconds)

    def _price(self, batch_size: int) -> Price | None:
        if self._unpriced is not None:
            (size, seconds), self._unpriced = self._unpriced, None
            self._costs.observe_decode(size, size, seconds)
        return self._costs.price(batch_size)


def _only_decodes(plan: SchedulerOutput) -> bool:
    """Whether every chunk is one token, from which its sequence draws."""
    rows = plan.batch.output_rows
    size = len(plan.batch.slots)
    return len(rows) == size and not plan.prompts and rows.item(-1) == size - 1


def _is_seated(sequence: Sequence | None) -> bool:
    return sequence is not None and sequence.slot != NO_SLOT


def _before_ending(
    rules: StopRules, sequence: Sequence, length: int, tokens: list[int]
) -> list[int]:
    """Cuts a draft before a token that would end the sequence, since nothing is drawn after it."""
    request, tail = sequence.request, sequence.tail
    if not request.stop_strings and set(tokens).isdisjoint(request.source.end_token_ids):
        return tokens
    for index, token in enumerate(tokens):
        num_output = length + index + 1 - request.prompt_len
        ending, tail = rules.check(request.source, request.stop_strings, tail, token, num_output)
        if ending is not None:
            return tokens[:index]
    return tokens


def _widen(plan: SchedulerOutput, counts: Int32Array) -> None:
    """Gives each chunk of a decode step this many rows, all of which draw."""
    batch = plan.batch
    ends = counts.cumsum(dtype=np.int32)
    plan.draw_rows = ends - counts
    batch.counts = counts
    batch.output_rows = np.arange(ends[-1], dtype=np.int32)
    batch.output_slots = batch.output_slots.repeat(counts)
    batch.output_targets = np.full(ends[-1], DRAW, np.int32)
    batch.output_num_top = batch.output_num_top.repeat(counts)


def _compare(drafts: Drafts, drawn: Int32Array, first_rows: Int32Array) -> Outcome:
    depths = np.arange(drafts.tokens.shape[1])
    has_draw = depths < np.minimum(drafts.num_guessed, drafts.counts + 1)[:, None]
    agrees = drafts.tokens == drawn.take(first_rows[:, None] + depths, mode="clip")
    right = np.logical_and.accumulate(agrees & has_draw, axis=1)
    num_right = right.sum(axis=1, dtype=np.int32)
    tried = has_draw & (depths <= num_right[:, None])
    return Outcome(tried, right, np.minimum(num_right, drafts.counts))
