"""The inputs that an encoder's steps read, and their checks. The kernels trust them."""

from dataclasses import dataclass

import numpy as np

from ebbtide.ops.encoder import POSITIONS, EncoderBatch
from ebbtide.types.arrays import Float32Array, Int32Array


@dataclass
class _Input:
    number: int  # among the arrays of a pass
    dtype: type[np.int32] | type[np.float32]
    widths: range = range(1, 2**31)
    limit: int = 2**31  # of ids, which are below it
    shaped_like: str | None = None


class Inputs:
    """Steps declare what they read, and get its number."""

    def __init__(self, first_number: int) -> None:
        self._first_number = first_number
        self._inputs: dict[str, _Input] = {}

    def ids(self, name: str, limit: int = 2**31, least_width: int = 1) -> int:
        wanted = self._declare(name, np.int32)
        wanted.limit = min(wanted.limit, limit)
        wanted.widths = range(max(wanted.widths.start, least_width), wanted.widths.stop)
        return wanted.number

    def rows(self, name: str, width: int) -> int:
        wanted = self._declare(name, np.float32)
        wanted.widths = range(width, width + 1)
        return wanted.number

    def factors(self, name: str, of_ids: str) -> int:
        wanted = self._declare(name, np.float32)
        wanted.shaped_like = of_ids
        return wanted.number

    def take(self, batch: EncoderBatch, num_rows: int) -> list[Int32Array | Float32Array]:
        """Each as [rows, width], in the order of their numbers."""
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
        return list(taken.values())

    def _declare(self, name: str, dtype: type[np.int32] | type[np.float32]) -> _Input:
        return self._inputs.setdefault(name, _Input(self._first_number + len(self._inputs), dtype))


def _positions(lengths: Int32Array, num_rows: int) -> Int32Array:
    positions = np.arange(num_rows, dtype=np.int32)
    if len(lengths) > 1:
        positions -= np.repeat(np.cumsum(lengths, dtype=np.int32) - lengths, lengths)
    return positions
