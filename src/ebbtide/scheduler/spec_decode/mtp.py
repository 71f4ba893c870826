"""Drafts with the model's own multi-token prediction (MTP) head.

The head's KV is one more layer of the model's, which every step fills for its own rows, so there is
never a prompt to catch up on. What the guesses write there lies past the committed positions.
"""

import time
from collections.abc import Callable

import numpy as np

from ebbtide.kv_cache.manager import BlockManager
from ebbtide.scheduler.slots import SlotTable
from ebbtide.scheduler.spec_decode.drafter import Opening, Wish
from ebbtide.scheduler.spec_decode.guessing import DraftRunner, GuessingDrafter
from ebbtide.types.arrays import BoolArray, Int32Array, Int64Array
from ebbtide.types.drafts import DraftModelShape
from ebbtide.types.step import ModelRunnerOutput, SamplerSpec, StateRows


class MtpDrafter(GuessingDrafter):
    def __init__(
        self,
        runner: DraftRunner,
        blocks: BlockManager,
        shape: DraftModelShape,
        max_draft: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`runner` and `blocks` are the model's own."""
        super().__init__(runner, blocks.tables, shape, max_draft, clock)
        self._blocks = blocks
        self._table: SlotTable  # of the last wish

    def seat(self, slot: int, sampler: SamplerSpec) -> None:
        super().seat(slot, sampler)
        self._just_opened.add(slot)

    def _ready(self, opening: Opening, wanted: BoolArray, most_behind: Int32Array) -> Int64Array:
        self._table = opening.table
        return np.flatnonzero(wanted)

    def _guess_first(self, wish: Wish) -> tuple[Wish, ModelRunnerOutput]:
        positions = wish.lengths - 1  # of the last token drawn, which the model has yet to see
        states = self._blocks.plan_guesses(wish.slots, positions)
        return wish, self._guess(wish.slots, positions, states)

    def _guess_after(self, slots: Int32Array, positions: Int32Array) -> ModelRunnerOutput:
        return self._guess(slots, positions, None)

    def _guess(
        self, slots: Int32Array, positions: Int32Array, states: StateRows | None
    ) -> ModelRunnerOutput:
        batch = self._batch(slots, positions, positions + 1)
        batch.is_mtp, batch.states = True, states
        if self._table.rope_lags[slots].any():
            batch.rope_positions = self._table.rope_positions(slots, positions, batch.counts)
        return self._run(batch)
