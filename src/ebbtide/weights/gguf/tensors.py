"""A GGUF file's tensors as `TensorSource`s, and the quantised ones as `GroupedSource`s too."""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from ebbtide.types.arrays import Bf16Array, ByteArray, Float32Array
from ebbtide.types.checks import shown
from ebbtide.types.quantized import GroupedRows, GroupFormat
from ebbtide.weights.damage import damaged
from ebbtide.weights.finite import check_finite
from ebbtide.weights.gguf.header import TensorEntry


@dataclass(frozen=True, eq=False)
class GgufTensor:
    entry: TensorEntry
    shape: tuple[int, ...]  # the entry's; a stack of matrices counts as one, of all their rows
    # Set where the file has rows i and i + size / 2 of each head side by side.
    paired_head_size: int | None = None
    added: float = 0.0  # what the file has added to every value

    def read(self, start: int, stop: int) -> Bf16Array:
        return check_finite(self._read_bf16(start, stop), self.entry.source.name, self.entry.name)

    def _read_bf16(self, start: int, stop: int) -> Bf16Array:
        if self.entry.type.name == "BF16" and not self.added:
            return self._read_bytes(start, stop).view(np.uint16).reshape(-1, *self.shape[1:])
        import ml_dtypes  # only here: many files are spared its import

        values = self.read_floats(start, stop)
        if self.added:
            values -= np.float32(self.added)
        return values.astype(ml_dtypes.bfloat16).view(np.uint16)

    def read_floats(self, start: int, stop: int) -> Float32Array:
        stored = self._read_bytes(start, stop).view(self.entry.type.block)
        if self.entry.type.name == "BF16":
            stored = (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32, copy=False).reshape(-1, *self.shape[1:])

    def _read_bytes(self, start: int, stop: int) -> ByteArray:
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        if start >= stop:
            return np.empty(0, np.uint8)
        if self.paired_head_size is None:
            return self._read_stored_rows(start, stop).reshape(-1)
        head, within = np.divmod(np.arange(start, stop), self.paired_head_size)
        half, pair = np.divmod(within, self.paired_head_size // 2)
        rows = head * self.paired_head_size + 2 * pair + half
        first = int(rows.min())
        span = self._read_stored_rows(first, int(rows.max()) + 1)
        chosen: ByteArray = span[rows - first]
        return chosen.reshape(-1)

    def _read_stored_rows(self, start: int, stop: int) -> ByteArray:
        row_bytes = self.entry.type.num_bytes(math.prod(self.shape[1:]))
        offset = self.entry.offset + start * row_bytes
        return self.entry.source.read(offset, (stop - start) * row_bytes).reshape(-1, row_bytes)


class QuantizedMatrix(GgufTensor):
    @property
    def group_format(self) -> GroupFormat:
        return cast(GroupFormat, self.entry.type.group_format)

    def read_groups(self, start: int, stop: int) -> GroupedRows:
        stored = self.entry.type
        assert stored.unpack is not None
        with np.errstate(invalid="ignore"):
            codes, scales, offsets = stored.unpack(self._read_bytes(start, stop).view(stored.block))
        if not np.isfinite(scales if offsets is None else offsets).all():
            problem = f"tensor {shown(self.entry.name)} has a scale that is not a number"
            raise damaged(self.entry.source.name, problem)
        num_groups = self.shape[1] // self.group_format.group_size
        return GroupedRows(
            codes.reshape(-1, self.shape[1]),
            scales.reshape(-1, num_groups),
            None if offsets is None else offsets.reshape(-1, num_groups),
        )

    def read_floats(self, start: int, stop: int) -> Float32Array:
        rows, group_format = self.read_groups(start, stop), self.group_format
        centred = (rows.codes - np.uint8(2 ** (group_format.bits - 1))).view(np.int8)
        values = centred.astype(np.float32).reshape(-1, group_format.group_size)
        values *= rows.scales.reshape(-1, 1)
        if rows.offsets is not None:
            values += rows.offsets.reshape(-1, 1)
        return values.reshape(rows.codes.shape)
