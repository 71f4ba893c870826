"""Drafts with a smaller model, which draws with the same settings and the same noise.

Nothing is computed for a sequence until drafting for it is expected to repay its prompt, so a busy
engine pays nothing for the draft model. Its KV is only a cache: it may be lost between any steps.
"""

import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

from ebbtide.kv_cache.drafting import CLOSED, DraftingBlockManager
from ebbtide.scheduler.spec_decode.acceptance import Acceptance
from ebbtide.scheduler.spec_decode.costs import StepCosts
from ebbtide.scheduler.spec_decode.draft_lengths import Forecast, Trials, forecast
from ebbtide.scheduler.spec_decode.drafter import Drafts, Opening, Outcome, Wish
from ebbtide.types.arrays import BoolArray, Int32Array
from ebbtide.types.drafts import DraftModelShape
from ebbtide.types.step import DRAW, ModelRunnerOutput, SamplerSpec, StepBatch

# A guess's kind is the band of the draft model's own probability for it. Greedy sequences have the
# first kinds and sampled ones as many again. The chances are assumed until more is known.
_BAND_LOGPROBS = np.log([0.1, 0.2, 0.35, 0.5, 0.7, 0.9])
_GREEDY_CHANCES = (0.2, 0.3, 0.4, 0.5, 0.65, 0.85, 0.95)
_SAMPLED_CHANCES = (0.45, 0.55, 0.6, 0.65, 0.7, 0.85, 0.95)
_OVERALL_CHANCES = (0.7, 0.7)  # greedy and sampled
_EXPECTED_OUTPUT = 128  # tokens still to come, where `max_tokens` allows more


class DraftRunner(Protocol):
    """The part of a runner that drafting uses."""

    def submit(self, batch: StepBatch) -> None: ...

    def collect(self) -> ModelRunnerOutput: ...

    def forget_samplers(self, slots: list[int]) -> None: ...


class ModelDrafter:
    """A `Drafter`."""

    def __init__(
        self,
        runner: DraftRunner,
        blocks: DraftingBlockManager,
        shape: DraftModelShape,
        max_draft: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._runner = runner
        self._blocks = blocks
        self._shape = shape
        self._max_draft = max_draft
        self._clock = clock
        num_slots = len(blocks.tables.tokens)
        self._by_confidence = Acceptance(_GREEDY_CHANCES + _SAMPLED_CHANCES, num_slots)
        self._overall = Acceptance(_OVERALL_CHANCES, num_slots)
        self._costs = StepCosts()
        self._trials = Trials()
        self._is_sampled = np.zeros(num_slots, np.int32)
        # False where a sequence has a token that a draft model with fewer ids cannot take.
        self._can_draft = np.ones(num_slots, np.bool_)
        self._samplers: dict[int, SamplerSpec] = {}  # by slot
        # A sampler goes with a slot's first step after each opening, so its blocks are read anew.
        self._just_opened: set[int] = set()
        self._forecast: Forecast | None = None  # behind the last wish; None never stops early
        self._is_uncollected = False

    def seat(self, slot: int, sampler: SamplerSpec) -> None:
        self._samplers[slot] = sampler
        self._is_sampled[slot] = sampler.temperature > 0
        self._can_draft[slot] = not self._shape.lacks_ids or (
            _highest_id(sampler) < self._shape.vocab_size
        )
        self._by_confidence.clear(slot)
        self._overall.clear(slot)

    def wish(self, opening: Opening) -> Wish | None:
        self._forecast = None
        if self._blocks.take_shortage():
            return None
        slots, lengths = opening.slots, opening.lengths
        room = np.minimum(opening.room(self._max_draft), self._shape.context - lengths)
        room = np.maximum(room, 0) * self._can_draft[slots]
        if opening.price is None:
            return self._open(opening, room, np.full(len(slots), self._shape.context))
        rates = self._overall.rates(slots, self._is_sampled[slots])
        self._forecast = forecast(opening, rates, room, self._costs, self._shape.relative_size)
        if self._forecast is not None:
            to_come = np.minimum(opening.table.horizon[slots] - lengths, _EXPECTED_OUTPUT)
            worth_computing = self._max_draft + to_come * self._forecast.prompt_tokens_per_token
            if wish := self._open(opening, room * self._forecast.drafts, worth_computing):
                self._trials.note_drafting()
                return wish
        self._forecast = None
        self._overall.fade_sequences()
        if (counts := self._trials.counts(slots, lengths, room)) is None:
            return None
        return self._open(opening, counts, np.full(len(slots), self._shape.token_budget))

    def draft(self, wish: Wish) -> Drafts | None:
        if self._blocks.is_short:
            return None
        slots, lengths, most, result = self._catch_up(wish)
        if result is None or not len(slots):
            return None
        shape = (len(slots), int(most.max()))
        tokens, kinds = np.zeros((2, *shape), np.int32)
        num_guessed, counts = np.zeros((2, len(slots)), np.int32)
        chances = np.ones(len(slots), np.float32)  # that all of a draft so far is accepted
        next_rates = self._overall.rates(slots, self._is_sampled[slots])
        first_kinds = self._is_sampled[slots] * len(_GREEDY_CHANCES)
        active = np.arange(len(slots))
        for depth in range(shape[1]):
            if depth:
                ends = lengths[active] + depth
                result = self._run(slots[active], ends - 1, ends, np.ones(len(active), np.bool_))
            self._blocks.tables.tokens[slots[active], lengths[active] + depth] = result.token_ids
            tokens[active, depth] = result.token_ids
            kind = first_kinds[active] + _BAND_LOGPROBS.searchsorted(result.logprobs)
            kinds[active, depth] = kind
            num_guessed[active] += 1
            chances[active] *= self._by_confidence.rates(slots[active], kind)
            if self._forecast is not None:
                active = active[chances[active] > self._forecast.least_chance]
            counts[active] += 1
            active = active[most[active] > depth + 1]
            if self._forecast is not None:
                active = active[self._forecast.go_on(chances[active] * next_rates[active])]
            if not len(active):
                break
        return Drafts(slots, lengths, tokens, kinds, num_guessed, counts)

    def learn(self, drafts: Drafts, outcome: Outcome) -> None:
        slots = drafts.slots
        self._by_confidence.learn(slots, drafts.kinds, outcome.right, outcome.tried)
        overall_kinds = drafts.kinds // len(_GREEDY_CHANCES)
        self._overall.learn(slots, overall_kinds, outcome.right, outcome.tried)
        # The last guess was never an input, so it has no KV.
        kept = drafts.lengths + np.minimum(outcome.num_accepted, drafts.num_guessed - 1)
        is_open = self._blocks.draft_lengths[slots] != CLOSED
        self._blocks.draft_lengths[slots[is_open]] = kept[is_open]

    def forget(self, slots: list[int]) -> None:
        for slot in slots:
            self._samplers.pop(slot, None)
        self._runner.forget_samplers(slots)

    def _open(self, opening: Opening, counts: Int32Array, most_behind: Int32Array) -> Wish | None:
        """Wishes for those with a count whose draft KV lacks no more than `most_behind` tokens."""
        blocks, table = self._blocks, opening.table
        slots, lengths = opening.slots, opening.lengths
        is_new = (counts > 0) & (blocks.draft_lengths[slots] == CLOSED)
        for row in np.flatnonzero(is_new).tolist():
            sequence = table.sequences[slots[row]]
            assert sequence is not None
            salt = sequence.request.source.cache_salt
            blocks.open_draft(sequence.slot, salt, int(lengths[row]), int(most_behind[row]))
            self._just_opened.add(sequence.slot)
        computed = blocks.draft_lengths[slots]
        behind = lengths - computed
        (rows,) = ((counts > 0) & (computed != CLOSED) & (behind <= most_behind)).nonzero()
        # Those that are nearly ready go first, and share the step's spare rows evenly.
        rows = rows[np.argsort(behind[rows], kind="stable")][: opening.spare_rows]
        if not len(rows):
            return None
        most = np.minimum(counts[rows], opening.spare_rows // len(rows)).astype(np.int32)
        return Wish(slots[rows], lengths[rows], most)

    def _catch_up(
        self, wish: Wish
    ) -> tuple[Int32Array, Int32Array, Int32Array, ModelRunnerOutput | None]:
        """Spends one step on the tokens without draft KV. A long prompt takes several calls.

        Returns the part of the wish that has caught up, and its first guesses.
        """
        blocks = self._blocks
        if self._shape.lacks_ids:
            wish = self._without_foreign_tokens(wish)
        starts = blocks.draft_lengths[wish.slots]
        behind = wish.lengths - starts
        left = self._shape.token_budget - (behind.cumsum(dtype=np.int32) - behind)
        ends = starts + np.minimum(left, behind)
        draws = ends == wish.lengths
        size = int(np.count_nonzero(left > 0))
        wanted = np.where(draws, ends + wish.counts - 1, ends)
        size = blocks.draft.reserve_many(wish.slots[:size], wanted[:size])
        slots, lengths, counts, starts, ends = (column[:size] for column in (*wish, starts, ends))
        draws = draws[:size]
        result = None
        if size:
            result = self._run(slots, starts, ends, draws)
            blocks.draft.commit(slots, ends)
            blocks.draft_lengths[slots] = ends
        return slots[draws], lengths[draws], counts[draws], result

    def _without_foreign_tokens(self, wish: Wish) -> Wish:
        for slot, length in zip(wish.slots.tolist(), wish.lengths.tolist(), strict=True):
            new = self._blocks.tables.tokens[slot, self._blocks.draft_lengths[slot] : length]
            self._can_draft[slot] = new.max() < self._shape.vocab_size
        return Wish(*(column[self._can_draft[wish.slots]] for column in wish))

    def _run(
        self, slots: Int32Array, starts: Int32Array, ends: Int32Array, draws: BoolArray
    ) -> ModelRunnerOutput:
        counts = ends - starts
        row_ends = counts.cumsum(dtype=np.int32)
        output_slots = slots[draws]
        new_slots = self._just_opened.intersection(slots.tolist())
        self._just_opened -= new_slots
        batch = StepBatch(
            tables=self._blocks.draft.tables,
            slots=slots,
            starts=starts,
            counts=counts,
            output_rows=row_ends[draws] - 1,
            output_slots=output_slots,
            output_targets=np.full(len(output_slots), DRAW, np.int32),
            output_num_top=np.zeros(len(output_slots), np.int32),  # for the guess's own logprob
            new_samplers=[(slot, self._samplers[slot]) for slot in new_slots],
        )
        if self._is_uncollected:  # Ctrl-C came between the two calls below
            self._is_uncollected = False
            self._runner.collect()
        start = self._clock()
        self._runner.submit(batch)
        self._is_uncollected = True
        try:
            result = self._runner.collect()
        finally:
            self._is_uncollected = False
        seconds, num_rows = self._clock() - start, int(row_ends[-1])
        if num_rows <= 2 * len(slots):
            self._costs.observe_decode(len(slots), num_rows, seconds)
        elif num_rows > self._max_draft * len(slots):
            self._costs.observe_prompt(num_rows, seconds)
        return result


def _highest_id(sampler: SamplerSpec) -> int:
    ids = [*sampler.end_token_ids, *sampler.allowed_token_ids]
    ids += [token for token, _ in sampler.logit_bias]
    ids += [token for word in sampler.bad_words for token in word]
    return max(ids, default=0)
