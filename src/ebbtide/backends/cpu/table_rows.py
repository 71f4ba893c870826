"""Fills the buffers of `TableRows` ops from their files, before a step's program runs."""

from collections.abc import Iterable

import numpy as np

from ebbtide.ops.layer_inputs import TableRows
from ebbtide.ops.trace import Op
from ebbtide.types.arrays import Float32Array
from ebbtide.types.step import StepBatch
from ebbtide.weights.row_reader import RowReader


class UnloadedTables:
    def __init__(self, ops: Iterable[Op], is_first_rank: bool) -> None:
        self.ops = [op for op in ops if isinstance(op, TableRows)]
        self._readers = {op: RowReader(op.table) for op in self.ops if is_first_rank}

    @property
    def held_bytes(self) -> int:
        return max((reader.held_bytes for reader in self._readers.values()), default=0)

    def open(self) -> None:
        for reader in self._readers.values():
            reader.open()

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def fill(self, op: TableRows, batch: StepBatch, rows: Float32Array) -> None:
        """`rows` has one for each token, with its padding. Raises WeightsReadError."""
        if op not in self._readers:
            rows[:] = 0
            return
        tokens = batch.tables.tokens
        chunks = zip(batch.slots, batch.starts, batch.counts, strict=True)
        ids = np.concatenate([tokens[slot, start : start + count] for slot, start, count in chunks])
        for first_row, encoded in batch.images:
            ids[first_row : first_row + len(encoded)] = op.image_token
        rows[:, op.width :] = 0
        self._readers[op].read(ids, rows[:, : op.width])
