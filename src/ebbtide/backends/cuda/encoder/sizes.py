"""The most that an encoder's tensors take at once, from its ops alone."""

from collections.abc import Iterator

from ebbtide.backends.cuda.step.passes import with_frees
from ebbtide.ops.elementwise import Standardize
from ebbtide.ops.encoder import (
    PER_SEQUENCE,
    AddTableRows,
    Encoder,
    EncoderAttention,
    Normalize,
    Pool,
    RowInput,
)
from ebbtide.ops.trace import MatMul, Op
from ebbtide.types.sizes import FLOAT_BYTES

_INPUT_BYTES = 128  # of a row: ids, positions and factors, and its part of the tiles


class TensorSizes:
    def __init__(self, encoder: Encoder, element_bytes: int) -> None:
        self._encoder = encoder
        self._element_bytes = element_bytes
        ropes = {op.rope for op in encoder.ops if isinstance(op, EncoderAttention) and op.rope}
        floats = sum(4 * len(rope.frequencies) for rope in ropes)
        floats += sum(op.size for op in encoder.ops if isinstance(op, RowInput))
        self._lasting_row_bytes = _INPUT_BYTES + FLOAT_BYTES * floats
        # Each as bytes for a row of the batch, and bytes for a sequence.
        self._peaks = set(self._while_each_op_runs())

    def peak_bytes(self, num_rows: int, num_sequences: int) -> int:
        peak = max(num_rows * by_row + num_sequences * other for by_row, other in self._peaks)
        return int(peak) + num_rows * self._lasting_row_bytes

    def _while_each_op_runs(self) -> Iterator[tuple[float, float]]:
        """An output is copied to the host at once, and so kept no longer than any result."""
        live: dict[Op, float] = {}  # bytes in one of its own rows
        for op, frees in with_frees(self._encoder.ops):
            is_pooled = self._encoder.rows_per_result[op] == PER_SEQUENCE
            element_bytes = FLOAT_BYTES if is_pooled else self._element_bytes
            passing = self._passing_bytes(op, element_bytes)
            if op in self._encoder.outputs.values():
                passing = max(passing, FLOAT_BYTES * op.width)
            if isinstance(op, MatMul) and op.residual is not None and not is_pooled:
                del live[op.residual]
            live[op] = op.width * element_bytes
            yield self._total({**live, op: live[op] + passing})
            for each in frees:
                live.pop(each, None)

    def _total(self, sizes: dict[Op, float]) -> tuple[float, float]:
        counts = self._encoder.rows_per_result
        by_row = sum(size / counts[op] for op, size in sizes.items() if counts[op] != PER_SEQUENCE)
        return by_row, sum(size for op, size in sizes.items() if counts[op] == PER_SEQUENCE)

    @staticmethod
    def _passing_bytes(op: Op, element_bytes: int) -> int:
        """What the op takes for a row, besides its inputs and its result."""
        if isinstance(op, MatMul):
            rounded = op.x.width if element_bytes == FLOAT_BYTES else 0
            return element_bytes * (rounded + op.width * (2 if op.weight.gated else 1))
        if isinstance(op, AddTableRows | Normalize | Standardize | Pool):
            return 2 * FLOAT_BYTES * op.width
        return 0
