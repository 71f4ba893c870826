"""Adds drafts to a planned step, and commits as many of their tokens as the model itself drew.

A draft token's row draws the token after it, exactly as a step of its own would. So a draft is
accepted up to its first token that differs from the draw at that position, and every committed
token is a draw. The KV of the rest lies past the committed positions, and is written over.
"""

import time
from collections.abc import Callable
from dataclasses import fields

import numpy as np

from ebbtide.scheduler.batch import SchedulerOutput
from ebbtide.scheduler.commit import Committer
from ebbtide.scheduler.running import RunningSet
from ebbtide.scheduler.sequence import NO_SLOT, Sequence
from ebbtide.scheduler.spec_decode.costs import Price, StepCosts
from ebbtide.scheduler.spec_decode.drafter import Drafter, Drafts, Opening, Outcome, Wish
from ebbtide.scheduler.stops import StopRules
from ebbtide.types.arrays import Int32Array, Int64Array
from ebbtide.types.drafts import DraftCounts
from ebbtide.types.step import DRAW, PENDING_TOKEN, ModelRunnerOutput

_LEAST_GAIN = 1.02
# Where steps overlap, a sequence's place after a draft is not known when the next is planned. If so
# large a share of the sequences draft, everyone waits for it, and the host's work is not hidden.
_MANY = 0.25
_LEAST_GAIN_OVER_OVERLAP = 1.15
# Otherwise those that draft sit the next step out, which costs each a token.
_LEAST_ACCEPTED_FOR_A_REST = 1.5
_NO_SLOTS = np.empty(0, np.int32)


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
        self.resting = _NO_SLOTS  # or these slots may not be in it until then
        self._adaptive = adaptive
        self._overlaps = overlaps
        self._clock = clock
        self._costs = StepCosts()
        self._step_start = 0.0  # of the oldest uncollected step
        # The batch size and seconds of the last decode without drafts. `_costs` gets them only when
        # a price is wanted: a step leaves the CPU's caches cold, so every call after it is slow.
        self._unpriced: tuple[int, float] | None = None
        # By the step's number, modulo 2: its drafts, and where their sequences are among its draws.
        self._drafted: list[tuple[Drafts, Int32Array] | None] = [None, None]
        self._last_slots = _NO_SLOTS  # of the last step planned

    def extend(
        self, plan: SchedulerOutput, running: RunningSet, rules: StopRules, spare_rows: int
    ) -> bool:
        """Returns whether it drafts, now or in a later step, and so may hold blocks ahead."""
        for slot, sampler in plan.batch.new_samplers:
            self.drafter.seat(slot, sampler)
        is_alone = running.num_submitted == running.num_collected + 1
        last_slots, self._last_slots = self._last_slots, plan.batch.slots
        self.holds_back, self.resting = False, _NO_SLOTS
        self._drafted[running.num_submitted % 2] = None
        wish = None
        if spare_rows > 0 and _only_decodes(plan):  # beside a prompt, no row is cheap
            # Behind an uncollected step the last token is not known, and a wish is only a forecast.
            lengths = plan.draw_positions
            if not is_alone:
                lengths = lengths - np.isin(plan.draw_slots, last_slots)
            wish = self._wish(plan, running, lengths, spare_rows)
        if wish is not None and is_alone:
            self._add_drafts(plan, running, rules, wish, np.arange(len(wish.slots)))
        elif wish is not None and not self.holds_back:
            known = np.flatnonzero(~np.isin(wish.slots, last_slots))
            self._add_drafts(plan, running, rules, wish, known)
        if is_alone:
            self.holds_back &= plan.num_drafts is not None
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
        if (drafted := self._drafted[(running.num_collected + 1) % 2]) is None:
            committer.commit(plan, result)
            return
        drafts, places = drafted
        assert plan.num_drafts is not None
        drafts.counts = plan.num_drafts[places]  # a grammar may have cut them
        first_rows = plan.draw_rows[places]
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
        self, plan: SchedulerOutput, running: RunningSet, lengths: Int32Array, spare_rows: int
    ) -> Wish | None:
        """Also decides who waits for the step: everyone, or only those that draft."""
        slots, drafter = plan.draw_slots, self.drafter
        if not drafter.may_guess(slots, lengths):
            return None
        price = None
        if self._adaptive and (price := self._price(len(slots))) is None:
            return None
        least_gain = _LEAST_GAIN_OVER_OVERLAP if self._overlaps else _LEAST_GAIN
        opening = Opening(running.slots, slots, lengths, spare_rows, price, least_gain)
        wish = drafter.wish(opening)
        are_many = wish is not None and len(wish.slots) >= _MANY * len(running.sequences)
        if are_many or drafter.runs_model or not self._overlaps:
            self.holds_back = wish is not None
            return wish
        if price is not None:
            opening.least_gain, opening.least_accepted = _LEAST_GAIN, _LEAST_ACCEPTED_FOR_A_REST
            wish = drafter.wish(opening)
        if wish is not None:
            self.resting = wish.slots
        return wish

    def _add_drafts(
        self,
        plan: SchedulerOutput,
        running: RunningSet,
        rules: StopRules,
        wish: Wish,
        rows: Int64Array,
    ) -> None:
        """For those rows of the wish, as far as there are blocks."""
        ends = wish.lengths + wish.counts
        rows = rows[: running.blocks.reserve_many(wish.slots[rows], ends[rows])]
        if not len(rows):
            return
        drafts = self.drafter.draft(Wish(*(column[: rows[-1] + 1] for column in wish)))
        if drafts is None:
            return
        if len(rows) <= rows[-1]:
            drafts = Drafts(*(getattr(drafts, each.name)[rows] for each in fields(drafts)))
        table = running.slots
        columns = (drafts.slots, drafts.lengths, drafts.counts, drafts.tokens)
        listed = zip(*(column.tolist() for column in columns), strict=True)
        for index, (slot, length, count, guesses) in enumerate(listed):
            sequence = table.sequences[slot]
            assert sequence is not None
            tokens = _before_ending(rules, sequence, length, guesses[:count])
            drafts.counts[index] = len(tokens)
            table.tables.tokens[slot, length : length + (len(tokens) or 1)] = (
                tokens or PENDING_TOKEN
            )
        place_of_slot = np.empty(table.size, np.int32)
        place_of_slot[plan.draw_slots] = np.arange(len(plan.draw_slots))
        places = place_of_slot[drafts.slots]
        self._drafted[running.num_submitted % 2] = drafts, places
        plan.num_drafts = np.zeros(len(plan.draw_slots), np.int32)
        plan.num_drafts[places] = drafts.counts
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
