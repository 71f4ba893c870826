"""A matrix whose weights are scale * (code - zero point), with both shared by a group of inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ebbtide.types.arrays import Bf16Array, Float32Array
from ebbtide.types.quantized import ScaledFormat, ScaledRows
from ebbtide.weights.quantization.scheme import Scheme
from ebbtide.weights.quantization.stored_module import FP8_TYPES, RowReader, damaged_tensor
from ebbtide.weights.stored import StoredTensor, check_finite

_USUAL_READ_WEIGHTS = 128 << 10
_LARGEST_FINITE = {"e4m3": 0x7E, "e5m2": 0x7B}  # codes, without their sign


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledMatrix:
    """A `ScaledSource`."""

    scheme: Scheme
    scaled_format: ScaledFormat
    shape: tuple[int, ...]
    tensor: StoredTensor  # that of the codes, for errors
    codes: RowReader  # [rows, inputs], in an array of their own
    scales: RowReader  # [rows, groups]
    zeros: RowReader | None = None  # [rows, groups]
    middle: int = 0  # the zero point where there are no `zeros`
    held_bytes: int = 0  # by a thread that reads it, from one read to the next

    @property
    def group_size(self) -> int:
        return self.scaled_format.group_size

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

    def read_scaled(self, start: int, stop: int) -> ScaledRows:
        start, stop = clipped(start, stop, self.shape[0])
        if self.tensor.type.name in FP8_TYPES:
            codes = self.tensor.read_bytes(start, stop)
            if (codes & 0x7F).max(initial=0) > _LARGEST_FINITE[self.scaled_format.codes]:
                raise damaged_tensor(self.tensor, "has NaN or infinity")
        else:
            codes = self.codes(start, stop)
        zeros = None if self.zeros is None else self.zeros(start, stop).astype(np.float32)
        return ScaledRows(codes, self.scales(start, stop), zeros)

    def _apply(self, operation: np.ufunc, values: Float32Array, by_group: NDArray[Any]) -> None:
        if (grouping := self.scaled_format.grouping) is not None:
            operation(values, by_group.take(grouping.read(), axis=1), out=values)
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
