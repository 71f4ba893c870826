"""Drafts by passes of a network, one for each token, with the sequence's own settings and noise.

A draft model and a model's own MTP head differ only in what they must do for their first guess.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

import numpy as np

from ebbtide.scheduler.spec_decode.acceptance import Acceptance
from ebbtide.scheduler.spec_decode.costs import StepCosts
from ebbtide.scheduler.spec_decode.draft_lengths import Forecast, Trials, forecast
from ebbtide.scheduler.spec_decode.drafter import Drafts, Opening, Outcome, Wish
from ebbtide.types.arrays import BoolArray, Int32Array, Int64Array
from ebbtide.types.drafts import DraftModelShape
from ebbtide.types.step import DRAW, ModelRunnerOutput, SamplerSpec, SequenceTables, StepBatch

# A guess's kind is the band of the network's own probability for it. Greedy sequences have the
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


class GuessingDrafter(ABC):
    """A `Drafter`."""

    runs_model = True

    def __init__(
        self,
        runner: DraftRunner,
        tables: SequenceTables,
        shape: DraftModelShape,
        max_draft: int,
        clock: Callable[[], float],
    ) -> None:
        self._runner = runner
        self._tables = tables
        self._shape = shape
        self._max_draft = max_draft
        self._clock = clock
        num_slots = len(tables.tokens)
        self._by_confidence = Acceptance(_GREEDY_CHANCES + _SAMPLED_CHANCES, num_slots)
        self._overall = Acceptance(_OVERALL_CHANCES, num_slots)
        self._costs = StepCosts()
        self._trials = Trials()
        self._is_sampled = np.zeros(num_slots, np.int32)
        # False where a sequence has a token that a network with fewer ids cannot take.
        self._can_draft = np.ones(num_slots, np.bool_)
        self._samplers: dict[int, SamplerSpec] = {}  # by slot
        # A sampler goes with the next pass of each of these slots, so its blocks are read anew.
        self._just_opened: set[int] = set()
        self._forecast: Forecast | None = None  # behind the last wish; None never stops early
        self._is_uncollected = False

    def seat(self, slot: int, sampler: SamplerSpec) -> None:
        self._samplers[slot] = sampler
        self._is_sampled[slot] = sampler.temperature > 0
        self._by_confidence.clear(slot)
        self._overall.clear(slot)

    def may_guess(self, slots: Int32Array, lengths: Int32Array) -> bool:
        return True

    def wish(self, opening: Opening) -> Wish | None:
        self._forecast = None
        slots, lengths = opening.slots, opening.lengths
        room = np.minimum(opening.room(self._max_draft), self._shape.context - lengths)
        room = np.maximum(room, 0) * self._can_draft[slots]
        if opening.price is None:
            return self._wish_for(opening, room, np.full(len(slots), self._shape.context))
        rates = self._overall.rates(slots, self._is_sampled[slots])
        self._forecast = forecast(opening, rates, room, self._costs, self._shape.relative_size)
        if self._forecast is not None:
            to_come = np.minimum(opening.table.horizon[slots] - lengths, _EXPECTED_OUTPUT)
            worth_computing = self._max_draft + to_come * self._forecast.prompt_tokens_per_token
            if wish := self._wish_for(opening, room * self._forecast.drafts, worth_computing):
                self._trials.note_drafting()
                return wish
        self._forecast = None
        self._overall.fade_sequences()
        if (counts := self._trials.counts(slots, lengths, room)) is None:
            return None
        return self._wish_for(opening, counts, np.full(len(slots), self._shape.token_budget))

    def draft(self, wish: Wish) -> Drafts | None:
        if (first := self._guess_first(wish)) is None:
            return None
        (slots, lengths, most), result = first
        shape = (len(slots), int(most.max()))
        tokens, kinds = np.zeros((2, *shape), np.int32)
        num_guessed, counts = np.zeros((2, len(slots)), np.int32)
        chances = np.ones(len(slots), np.float32)  # that all of a draft so far is accepted
        next_rates = self._overall.rates(slots, self._is_sampled[slots])
        first_kinds = self._is_sampled[slots] * len(_GREEDY_CHANCES)
        active = np.arange(len(slots))
        for depth in range(shape[1]):
            if depth:
                result = self._guess_after(slots[active], lengths[active] + depth - 1)
            self._tables.tokens[slots[active], lengths[active] + depth] = result.token_ids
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
        self._by_confidence.learn(drafts.slots, drafts.kinds, outcome.right, outcome.tried)
        overall_kinds = drafts.kinds // len(_GREEDY_CHANCES)
        self._overall.learn(drafts.slots, overall_kinds, outcome.right, outcome.tried)

    def forget(self, slots: list[int]) -> None:
        for slot in slots:
            self._samplers.pop(slot, None)
        self._runner.forget_samplers(slots)

    @abstractmethod
    def _ready(self, opening: Opening, wanted: BoolArray, most_behind: Int32Array) -> Int64Array:
        """The wanted rows that need no more than `most_behind` tokens computed, the best first."""

    @abstractmethod
    def _guess_first(self, wish: Wish) -> tuple[Wish, ModelRunnerOutput] | None:
        """Returns the part of the wish that has a first guess, if any has, and those guesses."""

    @abstractmethod
    def _guess_after(self, slots: Int32Array, positions: Int32Array) -> ModelRunnerOutput:
        """Guesses what follows the last guesses, which stand at `positions`."""

    def _wish_for(
        self, opening: Opening, counts: Int32Array, most_behind: Int32Array
    ) -> Wish | None:
        """Those that are ready share the step's spare rows evenly."""
        rows = self._ready(opening, counts > 0, most_behind)[: opening.spare_rows]
        if not len(rows):
            return None
        most = np.minimum(counts[rows], opening.spare_rows // len(rows)).astype(np.int32)
        return Wish(opening.slots[rows], opening.lengths[rows], most)

    def _batch(
        self,
        slots: Int32Array,
        starts: Int32Array,
        ends: Int32Array,
        draws: BoolArray | None = None,
    ) -> StepBatch:
        """The last row of each chunk draws, or of those that `draws` picks."""
        counts = ends - starts
        output_rows, output_slots = counts.cumsum(dtype=np.int32) - 1, slots
        if draws is not None:
            output_rows, output_slots = output_rows[draws], slots[draws]
        new_slots = self._just_opened.intersection(slots.tolist())
        self._just_opened -= new_slots
        return StepBatch(
            tables=self._tables,
            slots=slots,
            starts=starts,
            counts=counts,
            output_rows=output_rows,
            output_slots=output_slots,
            output_targets=np.full(len(output_slots), DRAW, np.int32),
            output_num_top=np.zeros(len(output_slots), np.int32),  # for the guess's own logprob
            new_samplers=[(slot, self._samplers[slot]) for slot in new_slots],
        )

    def _run(self, batch: StepBatch) -> ModelRunnerOutput:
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
        seconds, size, num_rows = self._clock() - start, len(batch.slots), int(batch.counts.sum())
        if num_rows <= 2 * size:
            self._costs.observe_decode(size, num_rows, seconds)
        elif num_rows > self._max_draft * size:
            self._costs.observe_prompt(num_rows, seconds)
        return result
