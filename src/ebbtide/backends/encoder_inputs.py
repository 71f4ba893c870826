"""The inputs that an encoder's ops read, and the checks of a batch. The kernels trust them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebbtide.ops.encoder import (
    GRID,
    POSITIONS,
    TOKENS,
    AddTableRows,
    Encoder,
    EncoderAttention,
    EncoderBatch,
    EncoderShape,
    RowInput,
)
from ebbtide.ops.trace import AddPositions, Embed, Op
from ebbtide.types.arrays import Float32Array, Int32Array


@dataclass
class _Input:
    dtype: type[Any]  # int32 or float32
    widths: range = range(1, 2**31)
    limit: int = 2**31  # of ids, which are below it
    shaped_like: str | None = None


class Inputs:
    def __init__(self, encoder: Encoder, shape: EncoderShape) -> None:
        self.length_multiple = math.lcm(*filter(None, encoder.rows_per_result.values()))
        self._outputs = encoder.outputs
        self._shape = shape
        self._inputs: dict[str, _Input] = {}
        for op in encoder.ops:
            self._declare(op)
        self.names = list(self._inputs)  # in the order of `take`

    def take(self, batch: EncoderBatch) -> dict[str, Int32Array | Float32Array]:
        """Each as [rows, width]. Raises ValueError for a batch that a runner cannot take."""
        self._check(batch)
        num_rows = int(batch.lengths.sum())
        taken: dict[str, Int32Array | Float32Array] = {}
        for name, wanted in self._inputs.items():
            if name not in batch.inputs:
                if name != POSITIONS:
                    raise ValueError(f"the batch has no input {name!r}")
                values: Int32Array | Float32Array = _positions(batch.lengths, num_rows)
            else:
                values = np.ascontiguousarray(batch.inputs[name], wanted.dtype)
            if len(values) != num_rows or values.size // num_rows not in wanted.widths:
                raise ValueError(f"input {name!r} has shape {values.shape}, for {num_rows} rows")
            taken[name] = values = values.reshape(num_rows, -1)
            if wanted.shaped_like and values.shape != taken[wanted.shaped_like].shape:
                raise ValueError(f"input {name!r} must have the shape of {wanted.shaped_like!r}")
            # As unsigned, a negative id is past every limit.
            if wanted.dtype is np.int32 and values.view(np.uint32).max() >= wanted.limit:
                raise ValueError(f"input {name!r} must be from 0 to {wanted.limit - 1:,}")
        return taken

    def zeros(self, num_rows: int) -> EncoderBatch:
        """One sequence that passes the checks, for a trial."""
        inputs = {
            name: np.zeros((num_rows, wanted.widths.start), wanted.dtype)
            for name, wanted in self._inputs.items()
        }
        return EncoderBatch(np.array([num_rows], np.int32), inputs)

    def _declare(self, op: Op) -> None:
        match op:
            case RowInput():
                self._inputs[op.key] = _Input(np.float32, range(op.size, op.size + 1))
            case Embed():
                self._declare_ids(TOKENS, op.table.num_outputs)
            case AddPositions():
                self._declare_ids(POSITIONS, op.table.num_outputs)
            case AddTableRows():
                self._declare_ids(op.ids, op.table.num_outputs)
                if op.factors:
                    self._inputs[op.factors] = _Input(np.float32, shaped_like=op.ids)
            case EncoderAttention() if op.rope is not None:
                width = 1 + max(op.rope.axes, default=0)
                self._declare_ids(GRID if op.rope.axes else POSITIONS, least_width=width)

    def _declare_ids(self, name: str, limit: int = 2**31, least_width: int = 1) -> None:
        wanted = self._inputs.setdefault(name, _Input(np.int32))
        wanted.limit = min(wanted.limit, limit)
        wanted.widths = range(max(wanted.widths.start, least_width), wanted.widths.stop)

    def _check(self, batch: EncoderBatch) -> None:
        lengths, (max_rows, max_sequences) = batch.lengths.tolist(), self._shape
        if not 0 < len(lengths) <= max_sequences or sum(lengths) > max_rows:
            raise ValueError(
                f"a batch has {len(lengths):,} sequences and {sum(lengths):,} rows; "
                f"it may have 1 to {max_sequences:,}, and {max_rows:,}"
            )
        if any(length < 1 or length % self.length_multiple for length in lengths):
            raise ValueError(f"each length must be a positive multiple of {self.length_multiple}")
        if batch.pool_starts is not None and len(batch.pool_starts) != len(lengths):
            raise ValueError("a batch needs one of its pool_starts for each sequence")
        for name in batch.outputs or ():
            if name not in self._outputs:
                raise ValueError(f"the encoder has no output {name!r}")


def _positions(lengths: Int32Array, num_rows: int) -> Int32Array:
    positions = np.arange(num_rows, dtype=np.int32)
    if len(lengths) > 1:
        positions -= np.repeat(np.cumsum(lengths, dtype=np.int32) - lengths, lengths)
    return positions
