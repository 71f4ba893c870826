"""Drafts with a smaller model.

Nothing is computed for a sequence until drafting for it is expected to repay its prompt, so a busy
engine pays nothing for the draft model. Its KV is only a cache: it may be lost between any steps.
"""

import time
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ebbtide.kv_cache.drafting import CLOSED, DraftingBlockManager
from ebbtide.scheduler.budget.step_times import StepTimes
from ebbtide.scheduler.spec_decode.drafter import Drafts, Opening, Outcome, Wish
from ebbtide.scheduler.spec_decode.guessing import DraftRunner, GuessingDrafter
from ebbtide.types.arrays import BoolArray, Int32Array, Int64Array
from ebbtide.types.drafts import DraftModelShape
from ebbtide.types.step import ModelRunnerOutput, SamplerSpec, StepBatch


class CatchUp(NamedTuple):
    """Keeps the pass in which a draft model computes a prompt within half of the target's step."""

    times: StepTimes  # the draft model's
    step_seconds: float

    def most_tokens(self, start: int) -> int:
        def seconds(count: int) -> float:
            return self.times.shared(count) + self.times.chunk(start, count)

        counts = range(1, self.times.trusted_rows + 1)
        return bisect_right(counts, self.step_seconds / 2, key=seconds)


class ModelDrafter(GuessingDrafter):
    def __init__(
        self,
        runner: DraftRunner,
        blocks: DraftingBlockManager,
        shape: DraftModelShape,
        max_draft: int,
        clock: Callable[[], float] = time.perf_counter,
        catch_up: CatchUp | None = None,
    ) -> None:
        super().__init__(runner, blocks.draft.tables, shape, max_draft, clock)
        self._blocks = blocks
        self._catch_up = catch_up

    def seat(self, slot: int, sampler: SamplerSpec) -> None:
        super().seat(slot, sampler)
        self._can_draft[slot] = not self._shape.lacks_ids or (
            _highest_id(sampler) < self._shape.vocab_size
        )

    def wish(self, opening: Opening) -> Wish | None:
        return None if self._blocks.take_shortage() else super().wish(opening)

    def learn(self, drafts: Drafts, outcome: Outcome) -> None:
        super().learn(drafts, outcome)
        if self._blocks.draft.has_state:
            return  # its own state is that before the guesses, and takes the right ones again
        # The last guess was never an input, so it has no KV.
        kept = drafts.lengths + np.minimum(outcome.num_accepted, drafts.num_guessed - 1)
        is_open = self._blocks.draft_lengths[drafts.slots] != CLOSED
        self._blocks.draft_lengths[drafts.slots[is_open]] = kept[is_open]

    def _ready(self, opening: Opening, wanted: BoolArray, most_behind: Int32Array) -> Int64Array:
        blocks, table = self._blocks, opening.table
        slots, lengths = opening.slots, opening.lengths
        for row in np.flatnonzero(wanted & (blocks.draft_lengths[slots] == CLOSED)).tolist():
            sequence = table.sequences[slots[row]]
            assert sequence is not None
            request = sequence.request.source
            blocks.open_draft(sequence.slot, request, int(lengths[row]), int(most_behind[row]))
            self._just_opened.add(sequence.slot)
        computed = blocks.draft_lengths[slots]
        behind = lengths - computed
        rows = np.flatnonzero(wanted & (computed != CLOSED) & (behind <= most_behind))
        return rows[np.argsort(behind[rows], kind="stable")]

    def _guess_first(self, wish: Wish) -> tuple[Wish, ModelRunnerOutput] | None:
        """Spends one pass on the tokens without draft KV. A long prompt takes several calls."""
        blocks = self._blocks
        if blocks.is_short:
            return None
        if self._shape.lacks_ids:
            wish = self._without_foreign_tokens(wish)
        starts = blocks.draft_lengths[wish.slots]
        behind = wish.lengths - starts
        budget, usual = self._shape.token_budget, (self._max_draft + 1) * len(behind)
        catch_up = self._catch_up if behind.sum() > usual else None
        if catch_up is not None:
            budget = min(budget, max(catch_up.most_tokens(int(starts[behind.argmax()])), usual))
        left = budget - (behind.cumsum(dtype=np.int32) - behind)
        ends = starts + np.minimum(left, behind)
        draws = ends == wish.lengths
        size = int(np.count_nonzero(left > 0))
        wanted = np.where(draws, ends + wish.counts - 1, ends)
        size = blocks.draft.reserve_many(wish.slots[:size], wanted[:size])
        if not size:
            return None
        slots, lengths, counts, starts, ends = (column[:size] for column in (*wish, starts, ends))
        draws = draws[:size]
        batch = self._batch(slots, starts, ends, draws)
        if blocks.draft.has_state:
            batch.states = blocks.draft.plan_states(slots, starts, ends, batch.counts)
        result = self._run(batch) if catch_up is None else self._run_timed(batch, catch_up.times)
        blocks.draft.commit(slots, ends)
        blocks.draft_lengths[slots] = ends
        return (Wish(slots[draws], lengths[draws], counts[draws]), result) if draws.any() else None

    def _run_timed(self, batch: StepBatch, times: StepTimes) -> ModelRunnerOutput:
        start = times.clock()
        result = self._run(batch)
        times.observe(batch, times.clock() - start)
        return result

    def _guess_after(self, slots: Int32Array, positions: Int32Array) -> ModelRunnerOutput:
        batch = self._batch(slots, positions, positions + 1)
        if self._blocks.draft.has_state:
            batch.states = self._blocks.draft.plan_guesses(slots, positions)
        return self._run(batch)

    def _without_foreign_tokens(self, wish: Wish) -> Wish:
        for slot, length in zip(wish.slots.tolist(), wish.lengths.tolist(), strict=True):
            new = self._tables.tokens[slot, self._blocks.draft_lengths[slot] : length]
            self._can_draft[slot] = new.max() < self._shape.vocab_size
        return Wish(*(column[self._can_draft[wish.slots]] for column in wish))


def _highest_id(sampler: SamplerSpec) -> int:
    ids = [*sampler.end_token_ids, *sampler.allowed_token_ids]
    ids += [token for token, _ in sampler.logit_bias]
    ids += [token for word in sampler.bad_words for token in word]
    return max(ids, default=0)
