"""A model's norm weights, biases and parameters. The kernels read float32, padded with zeros."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebbtide._kernels import PANEL_WIDTH, Placement
from ebbtide.backends.cpu.arena import Arena
from ebbtide.ops.weights import Norm, Parameter
from ebbtide.types.arrays import Float32Array
from ebbtide.types.dtype import Dtype
from ebbtide.types.quantized import TensorSource
from ebbtide.types.sizes import FLOAT_BYTES, round_up
from ebbtide.weights.stored import as_floats
from ebbtide.weights.views import read_bf16, read_exact, read_floats


@dataclass(frozen=True)
class _Vector:
    offset: int  # bytes
    source: TensorSource
    addend: float = 0.0
    placement: Placement | None = None  # of a matrix's bias, among its outputs


class Vectors:
    """They share the matrices' arena. Nothing is read or touched before `load`."""

    def __init__(self, arena: Arena, dtype: Dtype) -> None:
        self._arena = arena
        self._read = read_exact if dtype == "float16" else read_bf16
        self._vectors: list[_Vector] = []
        self._norm_offsets: dict[Norm, list[int]] = {}
        self._parameter_offsets: dict[Parameter, int] = {}

    def add_norm(self, norm: Norm) -> None:
        if norm in self._norm_offsets:
            return
        self._norm_offsets[norm] = [self._add(norm.weight, norm.offset)]
        if norm.bias is not None:
            self._norm_offsets[norm].append(self._add(norm.bias))

    def add_parameter(self, parameter: Parameter) -> None:
        if parameter not in self._parameter_offsets:
            size = round_up(math.prod(parameter.shape), PANEL_WIDTH)
            self._parameter_offsets[parameter] = self._arena.reserve(FLOAT_BYTES * size)

    def add_biases(
        self, biases: Sequence[TensorSource], placements: Sequence[Placement], num_outputs: int
    ) -> int | None:
        """Makes one vector of a matrix's biases. Returns its offset, or None if there are none."""
        if not biases:
            return None
        offset = self._arena.reserve(FLOAT_BYTES * num_outputs)
        for bias, placement in zip(biases, placements, strict=True):
            self._vectors.append(_Vector(offset, bias, placement=placement))
        return offset

    def weight_address(self, norm: Norm | None) -> int:
        """0 for no norm."""
        return 0 if norm is None else self._arena.address + self._norm_offsets[norm][0]

    def bias_address(self, norm: Norm) -> int:
        """0 for a norm without one."""
        return 0 if norm.bias is None else self._arena.address + self._norm_offsets[norm][1]

    def address(self, parameter: Parameter | None) -> int:
        """0 for none. A matrix lies there transposed."""
        return 0 if parameter is None else self._arena.address + self._parameter_offsets[parameter]

    def load(self) -> None:
        for parameter, offset in self._parameter_offsets.items():
            values = _values_of(parameter).T.reshape(-1)
            self._arena.memory[offset:].view(np.float32)[: len(values)] = values
        for vector in self._vectors:
            size = vector.source.shape[0]
            values = as_floats(self._read(vector.source, 0, size)) + np.float32(vector.addend)
            floats = self._arena.memory[vector.offset :].view(np.float32)
            if vector.placement is None:
                floats[:size] = values
            else:
                floats[list(map(vector.placement.output_of, range(size)))] = values

    def _add(self, source: TensorSource, addend: float = 0.0) -> int:
        offset = self._arena.reserve(FLOAT_BYTES * round_up(source.shape[0], PANEL_WIDTH))
        self._vectors.append(_Vector(offset, source, addend))
        return offset


def _values_of(parameter: Parameter) -> Float32Array:
    values = np.concatenate([read_floats(part, 0, part.shape[0]) for part in parameter.parts])
    return values if parameter.convert is None else parameter.convert(values)
