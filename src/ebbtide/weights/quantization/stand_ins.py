"""Matrices in the formats that a quantization config calls for, where no file is read."""

from dataclasses import dataclass

import numpy as np

from ebbtide.types.arrays import Bf16Array
from ebbtide.types.quantized import GroupedRows, GroupFormat, ScaledFormat, ScaledRows, TensorSource
from ebbtide.weights.checkpoint import Checkpoint
from ebbtide.weights.quantization.scheme import QuantizationConfig, Scheme


class StandInCheckpoint(Checkpoint):
    """Over shapes alone, or over dummy weights."""

    def __init__(self, plain: Checkpoint, config: QuantizationConfig) -> None:
        self._plain, self._config = plain, config

    def take(self, name: str, *shape: int) -> TensorSource:
        plain = self._plain.take(name, *shape)
        # Not the taps of a convolution, nor the biases of a stack of experts.
        is_matrix = len(shape) > 1 and shape[-2] > 1 and not name.endswith("bias")
        scheme = self._config.scheme_of(name.removesuffix(".weight")) if is_matrix else None
        if scheme is None:
            return plain
        scaled_format = scheme.scaled_format(shape[-1])
        if (group_format := scheme.group_format(shape[-1])) is None:
            return _Matrix(scheme, plain.shape, plain, scaled_format)
        return _GroupedMatrix(scheme, plain.shape, plain, scaled_format, group_format)

    def take_transposed(self, name: str, num_rows: int, width: int) -> TensorSource:
        if self._config.scheme_of(name.removesuffix(".weight")):
            return self.take(name, num_rows, width)
        return super().take_transposed(name, num_rows, width)


@dataclass(frozen=True, eq=False)
class _Matrix:
    scheme: Scheme
    shape: tuple[int, ...]
    plain: TensorSource
    scaled_format: ScaledFormat | None

    def read(self, start: int, stop: int) -> Bf16Array:
        return self.plain.read(start, stop)

    def read_scaled(self, start: int, stop: int) -> ScaledRows:
        """Codes from the random weights' low bits, with scales that keep an input's variance."""
        assert self.scaled_format is not None
        kind, width = self.scaled_format.codes, self.shape[1]
        codes = self.plain.read(start, stop).astype(np.uint8)
        if kind == "e4m3":
            codes &= 0x87
            codes |= 0x38  # from 1 to 2, of either sign
            middle, deviation = 0, 1.5
        else:
            middle = 8 if kind == "int4" else 128
            codes &= 2 * middle - 1
            codes[codes == 0] = middle  # the lowest has no twin
            deviation = middle / 3**0.5
        shape = len(codes), -(-width // self.scaled_format.group_size)
        scales = np.full(shape, 1 / (deviation * width**0.5), np.float32)
        zeros = np.full(shape, middle, np.float32) if self.scaled_format.has_zeros else None
        return ScaledRows(codes, scales, zeros)


@dataclass(frozen=True, eq=False)
class _GroupedMatrix(_Matrix):
    """Its codes are the random weights' low bits. Like them, it keeps its input's variance."""

    group_format: GroupFormat

    def read_groups(self, start: int, stop: int) -> GroupedRows:
        group_format, width = self.group_format, self.shape[1]
        codes = self.plain.read(start, stop).astype(np.uint8)
        codes &= 15
        scales = np.ones((len(codes), width // group_format.group_size), np.float32)
        if group_format.levels:
            first, second = np.hsplit(codes, 2)
            factor = 1 / (np.std(group_format.levels) * width**0.5)
            factors = np.full((len(codes), 1), factor, np.float32)
            pairs = (first | second << 4).astype(np.uint8, copy=False)
            return GroupedRows(pairs, scales, None, factors)
        codes |= (codes == 0).view(np.uint8) << 3  # the lowest has no twin, and becomes a zero
        scales /= np.float32(np.std(range(-7, 8)) * width**0.5)
        return GroupedRows(
            codes, scales, np.zeros_like(scales) if group_format.has_offsets else None
        )

    def read(self, start: int, stop: int) -> Bf16Array:
        values = self.read_groups(start, stop).values(self.group_format)
        return (values.view(np.uint32) >> 16).astype(np.uint16)
