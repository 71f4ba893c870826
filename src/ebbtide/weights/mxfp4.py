"""MXFP4: 4-bit floats (E2M1), each 32 of which share a power of two (E8M0)."""

import fnmatch
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, TypeAlias

import numpy as np

from ebbtide.types.arrays import Bf16Array, ByteArray, Float32Array
from ebbtide.types.checks import shown
from ebbtide.types.quantized import GroupedRows, GroupFormat
from ebbtide.weights.damage import damaged
from ebbtide.weights.json_files import Fields

GROUP_SIZE: Final = 32
# Twice the floats, which makes them whole numbers. The scales are halved for it.
LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
UNIT_EXPONENT = 128  # the stored byte of a scale of 1
_SCALES = np.ldexp(np.float32(1), np.arange(256) - UNIT_EXPONENT)
_SCALES[253:] = np.nan  # 255 means that, and with the others a weight can pass float32's range
MAX_SKIPPED_MODULES = 4096

_ByteRows: TypeAlias = Callable[[int, int], ByteArray]  # gives rows [start:stop]


def scales_of(exponents: ByteArray) -> Float32Array:
    scales: Float32Array = _SCALES.take(exponents)
    return scales


@dataclass(frozen=True, eq=False)
class Mxfp4Matrix:
    """A `GroupedSource` whose codes and exponents are kept apart, as in safetensors."""

    group_format = GroupFormat(4, GROUP_SIZE, False, LEVELS, pairs_neighbours=True)
    shape: tuple[int, ...]
    codes: _ByteRows
    exponents: _ByteRows
    file: str = ""  # for errors, as is the next
    name: str = ""

    def read_groups(self, start: int, stop: int) -> GroupedRows:
        scales = scales_of(self.exponents(start, stop))
        if np.isnan(scales).any():
            raise damaged(self.file, f"tensor {shown(self.name)} has a scale that is not a number")
        return GroupedRows(self.codes(start, stop), scales, None)

    def read(self, start: int, stop: int) -> Bf16Array:
        values = self.read_groups(start, stop).values(self.group_format)
        return (values.view(np.uint32) >> 16).astype(np.uint16)  # the low bits are zeros


def is_in_mxfp4(config: Fields, module: str) -> bool:
    """Whether `quantization_config` says so of a module, such as model.layers.0.mlp.experts."""
    if not (scheme := config.part("quantization_config")).values:
        return False
    if scheme.get("quant_method") != "mxfp4":
        raise scheme.wrong("quant_method", "mxfp4 in this architecture")
    skipped = scheme.get("modules_to_not_convert", [])
    if not (
        isinstance(skipped, list)
        and len(skipped) <= MAX_SKIPPED_MODULES
        and all(isinstance(each, str) for each in skipped)
    ):
        raise scheme.wrong("modules_to_not_convert", f"at most {MAX_SKIPPED_MODULES:,} names")
    # A name may be that of a parent, or the end of the module's own.
    return not any(
        module.endswith(each) or fnmatch.fnmatchcase(f"{module}.", f"{each.rstrip('.')}.*")
        for each in skipped
    )
