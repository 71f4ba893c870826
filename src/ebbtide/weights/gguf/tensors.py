"""A GGUF file's tensors as `TensorSource`s, and the quantised ones as `GroupedSource`s too."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from ebbtide.types.arrays import ByteArray, ExactArray, Float32Array
from ebbtide.types.checks import shown
from ebbtide.types.quantized import BLOCK_INPUTS, GroupedRows, GroupFormat
from ebbtide.weights.damage import damaged
from ebbtide.weights.stored import StoredTensor


@dataclass(frozen=True, eq=False)
class GgufTensor(StoredTensor):
    # Set where the file has rows i and i + size / 2 of each head side by side.
    paired_head_size: int | None = None
    added: float = 0.0  # what the file has added to every value
    # What a quantised matrix is still to be multiplied by: one float, or one for each expert.
    factors: StoredTensor | None = None

    def _values(self, start: int, stop: int) -> ExactArray:
        if not (self.added or self.type.unpack):
            return self._stored(start, stop)
        values = self.read_floats(start, stop)
        if self.added:
            values -= np.float32(self.added)
        return values

    def read_bytes(self, start: int, stop: int) -> ByteArray:
        wanted = range(self.shape[0])[start:stop]
        if self.paired_head_size is None or not wanted:
            return super().read_bytes(start, stop)
        head, within = np.divmod(np.arange(wanted.start, wanted.stop), self.paired_head_size)
        half, pair = np.divmod(within, self.paired_head_size // 2)
        rows = head * self.paired_head_size + 2 * pair + half
        first = int(rows.min())
        chosen: ByteArray = super().read_bytes(first, int(rows.max()) + 1)[rows - first]
        return chosen


class QuantizedMatrix(GgufTensor):
    @property
    def group_format(self) -> GroupFormat:
        return cast(GroupFormat, self.type.group_format)

    def read_groups(self, start: int, stop: int) -> GroupedRows:
        assert self.type.unpack is not None
        blocks = self.read_bytes(start, stop).reshape(-1).view(self.type.block)
        num_groups = self.shape[1] // self.group_format.group_size
        factors = None if self.factors is None else self._row_factors(self.factors, start, stop)
        with np.errstate(invalid="ignore", over="ignore"):
            codes, scales, offsets, *span_units = self.type.unpack(blocks)
            scales = scales.reshape(-1, num_groups)
            offsets = None if offsets is None else offsets.reshape(-1, num_groups)
            units = self._block_units(span_units[0]) if span_units else None
            # Neither multiples of a unit nor the scales of a table can take the factors in.
            if factors is not None and units is not None:
                units, factors = units * factors[..., None], None
            elif factors is not None and not self.group_format.levels:
                offsets = None if offsets is None else offsets * factors
                scales, factors = scales * factors, None
        floats = (scales, offsets, factors, units)
        if not all(each is None or np.isfinite(each).all() for each in floats):
            problem = f"tensor {shown(self.name)} has a scale that is not a number"
            raise damaged(self.source.name, problem)
        code_bytes = self.shape[1] // self.group_format.codes_per_byte
        return GroupedRows(codes.reshape(-1, code_bytes), scales, offsets, factors, units)

    def _block_units(self, span_units: Float32Array) -> Float32Array:
        units = span_units.repeat(self.group_format.span_blocks, axis=0)
        return units.reshape(-1, self.shape[1] // BLOCK_INPUTS, units.shape[1])

    def _row_factors(self, factors: StoredTensor, start: int, stop: int) -> Float32Array:
        """[rows, 1]."""
        rows, count = range(self.shape[0])[start:stop], factors.shape[0]
        experts = np.arange(rows.start, rows.stop) // (self.shape[0] // count)
        return factors.read_floats(0, count)[experts, None]

    def read_floats(self, start: int, stop: int) -> Float32Array:
        return self.read_groups(start, stop).values(self.group_format)
