"""4-bit floats (E2M1). In NVFP4 each 16 share an FP8 scale, and the tensor has a float more.

In MXFP4 each 32 share a power of two.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ebbtide.types.arrays import Bf16Array, Float32Array
from ebbtide.types.quantized import GroupedRows, GroupFormat, TensorSource
from ebbtide.weights.mxfp4 import LEVELS
from ebbtide.weights.quantization.scaled import as_bf16, clipped
from ebbtide.weights.quantization.stored_module import (
    BY_TENSOR,
    EXPONENT_TYPES,
    Block,
    Grid,
    StoredModule,
    checked_scales,
    damaged_tensor,
)
from ebbtide.weights.stored import FLOAT_TYPES, StoredTensor

_LEVEL = np.float32(0.5)  # what 1 in LEVELS stands for


@dataclass(frozen=True)
class Fp4:
    group_size: Literal[16, 32]
    codes_part: str
    tensor_scale_part: str | None = None
    divides: bool = False  # by the tensor's scale

    @property
    def name(self) -> str:
        return "NVFP4" if self.tensor_scale_part else "MXFP4"

    def group_format(self, width: int) -> GroupFormat | None:
        if width % self.group_size:
            return None
        return GroupFormat(4, self.group_size, False, LEVELS, pairs_neighbours=True)

    def scaled_format(self, width: int) -> None:
        return None

    def take(self, module: StoredModule) -> TensorSource:
        if (group_format := self.group_format(module.width)) is None:
            problem = f"has {module.width:,} inputs, which make no groups of {self.group_size}"
            raise module.error(self.codes_part, problem)
        codes = module.take(self.codes_part, ["U8"], (module.num_rows, module.width // 2))
        scale_types = ["F8_E4M3"] if self.tensor_scale_part else EXPONENT_TYPES
        scales = module.take_grid("weight_scale", scale_types, Block(1, self.group_size))
        tensor_scale = None
        if self.tensor_scale_part:
            tensor_scale = module.take_grid(self.tensor_scale_part, FLOAT_TYPES, BY_TENSOR)
        return _Fp4Matrix(self, module.shape, group_format, codes, scales, tensor_scale)


@dataclass(frozen=True, eq=False)
class _Fp4Matrix:
    """A `GroupedSource`."""

    scheme: Fp4
    shape: tuple[int, ...]
    group_format: GroupFormat
    codes: StoredTensor
    scales: Grid
    tensor_scale: Grid | None

    def read_groups(self, start: int, stop: int) -> GroupedRows:
        start, stop = clipped(start, stop, self.shape[0])
        scales = self.scales.read(start, stop)
        if np.signbit(scales).any():
            raise damaged_tensor(self.scales.tensor, "has a negative scale")
        return GroupedRows(
            self.codes.read_bytes(start, stop), scales, None, self._factors(start, stop)
        )

    def read(self, start: int, stop: int) -> Bf16Array:
        return as_bf16(self.read_groups(start, stop).values(self.group_format), self.codes)

    def _factors(self, start: int, stop: int) -> Float32Array:
        if self.tensor_scale is None:
            return np.full((stop - start, 1), _LEVEL)
        stored = self.tensor_scale.read(start, stop)
        with np.errstate(divide="ignore", over="ignore"):
            factors = _LEVEL / stored if self.scheme.divides else _LEVEL * stored
        return checked_scales(factors, self.tensor_scale.tensor)
