"""Carries a step to the other ranks, which keep copies of the scheduler's tables.

A slot's row changes only from the start of its next chunk on, or as a whole when the slot gets a
new sampler. So a decode step sends one entry for each sequence, however long the contexts are.
"""

import numpy as np

from ebbtide.backends.interface import StepShape
from ebbtide.distributed.messages import Step
from ebbtide.types.arrays import Int32Array
from ebbtide.types.ranges import spread
from ebbtide.types.step import (
    DRAW,
    NO_LOGPROBS,
    ImageRows,
    SamplerSpec,
    SequenceTables,
    StateRows,
    StepBatch,
)

_UNUSED_SAMPLER = SamplerSpec(prompt_len=0)


class StepWriter:
    def __init__(self, runner: int, shape: StepShape) -> None:
        self._runner = runner
        self._block_size = shape.block_size
        self._sent = np.zeros(shape.max_slots, np.int32)  # leading columns of each slot's blocks

    def start_over(self) -> None:
        """For when the readers have forgotten their tables."""
        self._sent.fill(0)

    def write(self, batch: StepBatch) -> Step:
        slots, starts, counts = batch.slots, batch.starts, batch.counts
        seated = [slot for slot, _ in batch.new_samplers]
        self._sent[seated] = 0
        firsts = np.minimum(self._sent[slots], starts // self._block_size)
        self._sent[slots] = stops = -(-(starts + counts) // self._block_size)
        entries = _cells(slots, firsts, stops - firsts)
        positions = batch.rope_positions
        return Step(
            runner=self._runner,
            slots=slots,
            starts=starts,
            counts=counts,
            tokens=batch.tables.tokens[_cells(slots, starts, counts)],
            output_rows=batch.output_rows,
            output_slots=batch.output_slots,
            seated=seated,
            block_slots=entries[0],
            block_columns=entries[1],
            blocks=[table[entries] for table in batch.tables.blocks],
            states=list(batch.states or ()),
            is_mtp=batch.is_mtp,
            adapters=batch.adapters,
            images=[(row, len(encoded), encoded.shape[1]) for row, encoded in batch.images],
            rope_positions=None if positions is None else positions.reshape(-1),
        )


class StepReader:
    """Its tables take memory as they are written to."""

    def __init__(self, shape: StepShape, context: int, num_tables: int) -> None:
        columns = context // shape.block_size + 1
        self._tables = SequenceTables(
            np.zeros((shape.max_slots, context + 1), np.int32),
            tuple(np.zeros((shape.max_slots, columns), np.int32) for _ in range(num_tables)),
        )

    def read(self, step: Step) -> StepBatch:
        self._tables.tokens[_cells(step.slots, step.starts, step.counts)] = step.tokens
        for table, blocks in zip(self._tables.blocks, step.blocks, strict=True):
            table[step.block_slots, step.block_columns] = blocks
        positions = step.rope_positions
        return StepBatch(
            tables=self._tables,
            slots=step.slots,
            starts=step.starts,
            counts=step.counts,
            output_rows=step.output_rows,
            output_slots=step.output_slots,
            output_targets=np.full_like(step.output_rows, DRAW),
            output_num_top=np.full_like(step.output_rows, NO_LOGPROBS),
            new_samplers=[(slot, _UNUSED_SAMPLER) for slot in step.seated],
            states=StateRows(*step.states) if step.states else None,
            is_mtp=step.is_mtp,
            adapters=step.adapters,
            # Rank 0's rows reach this one in the sums over ranks.
            images=[ImageRows(row, np.zeros(shape, np.float32)) for row, *shape in step.images],
            rope_positions=None if positions is None else positions.reshape(-1, 3),
        )


def _cells(
    slots: Int32Array, firsts: Int32Array, counts: Int32Array
) -> tuple[Int32Array, Int32Array]:
    """The rows and columns of a run in each of the slots."""
    run, index = spread(counts)
    return slots[run], firsts[run] + index
