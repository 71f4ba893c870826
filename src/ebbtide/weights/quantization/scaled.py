"""A matrix whose weights are scale * (code - zero point), with both shared by a group of inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ebbtide.types.arrays import Bf16Array, Float32Array
from ebbtide.weights.quantization.scheme import Scheme
from ebbtide.weights.quantization.stored_module import RowReader
from ebbtide.weights.stored import StoredTensor, check_finite

_USUAL_READ_WEIGHTS = 128 << 10


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledMatrix:
    """A `TensorSource`."""

    scheme: Scheme
    shape: tuple[int, ...]
    tensor: StoredTensor  # that of the codes, for errors
    codes: RowReader  # [rows, inputs], in an array of their own
    scales: RowReader  # [rows, groups]
    group_size: int
    zeros: RowReader | None = None  # [rows, groups]
    middle: int = 0  # the zero point where there are no `zeros`
    group_index: RowReader | None = None  # of each input, where groups are not runs of inputs
    held_bytes: int = 0  # by a thread that reads it, from one read to the next

    @property
    def reading_bytes(self) -> int:
        """NumPy looks codes up through an index of 8 bytes, and a read has at least 32 rows."""
        return self.held_bytes + 8 * max(_USUAL_READ_WEIGHTS, 32 * self.shape[1])

    def read(self, start: int, stop: int) -> Bf16Array:
        start, stop = clipped(start, stop, self.shape[0])
        values = self.codes(start, stop).astype(np.float32, copy=False)
        if self.zeros is not None:
            self._apply(np.subtract, values, self.zeros(start, stop).astype(np.float32))
        elif self.middle:
            values -= np.float32(self.middle)
        with np.errstate(invalid="ignore"):  # an infinite code times zero
            self._apply(np.multiply, values, self.scales(start, stop))
        return as_bf16(values, self.tensor)

    def _apply(self, operation: np.ufunc, values: Float32Array, by_group: NDArray[Any]) -> None:
        if self.group_index is not None:
            operation(values, by_group.take(self.group_index(0, self.shape[1]), axis=1), out=values)
            return
        count = self.shape[1] // self.group_size
        whole, rest = np.hsplit(values, [count * self.group_size])
        if count:
            groups = whole.reshape(len(values), count, self.group_size)  # still a view
            operation(groups, by_group[:, :count, None], out=groups)
        operation(rest, by_group[:, -1:], out=rest)


def clipped(start: int, stop: int, num_rows: int) -> tuple[int, int]:
    start, stop, _ = slice(start, stop).indices(num_rows)
    return start, max(start, stop)


def as_bf16(values: Float32Array, tensor: StoredTensor) -> Bf16Array:
    """Rounds ties away from zero, and spoils `values`. ml_dtypes takes longer."""
    bits = values.view(np.uint32)
    bits += 0x8000
    bits >>= 16
    return check_finite(bits.astype(np.uint16), tensor.source.name, tensor.name)
