"""How a matrix lies in the GPU's memory, and how a kernel turns a tile of it into floats.

A quantised weight is factor * (scale * (code - zero point) + offset). Each output has a factor, a
power of two that brings its scales to at most 1, where a small type holds them exactly. A row has
a place for each input, padded to whole blocks. In a block of 4-bit codes, field p of word w is
place 8 * p + w, so that the words which a thread loads hold the inputs that its tensor core takes.

Codes become floats by moving bits, since sm_80 has no small floats and converts integers slowly.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import ceil_div

BLOCK = 64
WHOLE_ROW = 1 << 30  # as the size of a group
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# A scale of e2m1 codes is a byte with 3 bits of fraction and 5 of exponent, less this bias.
SCALE_BYTE_BIAS = 31

_TILE_ROWS, _TILE_PLACES = 16, 128
_BLOCK = tl.constexpr(BLOCK)
# Eight levels to an integer, a byte each, as int8's codes.
_IQ4_LOW, _IQ4_HIGH = (
    tl.constexpr(int.from_bytes(bytes(level + 128 for level in half), "little", signed=True))
    for half in (IQ4_LEVELS[:8], IQ4_LEVELS[8:])
)
_SCALE_BYTE_BITS = tl.constexpr(127 + 126 - SCALE_BYTE_BIAS << 23)
_SIGN = tl.constexpr(-(1 << 31))


@dataclass(frozen=True, slots=True)
class Format:
    codes: Literal["float", "int4", "int8", "e2m1", "e4m3", "e5m2", "iq4"]
    num_places: int  # in a row; floats have no padding
    group_size: int = 0  # places that share a scale: 16, 32, 64 or a multiple of 128. 0: no scales.
    shift: Literal["zeros", "offsets"] | None = None  # without zeros, the middle code is zero
    is_gathered: bool = False  # place i is not input i

    @property
    def bits(self) -> int:
        return {"float": 16, "int8": 8, "e4m3": 8, "e5m2": 8}.get(self.codes, 4)

    @property
    def num_groups(self) -> int:
        return self.group_size and ceil_div(self.num_places, self.group_size)

    @property
    def scale_type(self) -> torch.dtype:
        if self.codes == "e2m1":
            return torch.uint8
        return torch.float32 if self.bits == 8 and self.group_size >= 64 else torch.float16


class Stored(NamedTuple):
    """Rows in one format: some of a matrix's outputs, or those of each expert in turn."""

    format: Format
    codes: torch.Tensor  # [rows, places] floats or int8, or [rows, places / 8] int32
    factors: torch.Tensor | None = None  # [rows] float32
    scales: torch.Tensor | None = None  # [groups, rows]
    shifts: torch.Tensor | None = None  # [groups, rows] float16

    @property
    def arguments(self) -> dict[str, object]:
        """As the kernels name them."""
        return {
            "codes": self.codes,
            "factors": self.factors,
            "scales": self.scales,
            "shifts": self.shifts,
            "num_stored": self.codes.shape[0],
            "num_blocks": ceil_div(self.format.num_places, BLOCK),
            "CODES": self.format.codes,
            "GROUP_SIZE": self.format.group_size,
            "SHIFT": self.format.shift,
        }


@triton.jit
def _load_fields(
    codes, row, is_row, first_block, num_blocks,
    CODES: tl.constexpr, PLACES: tl.constexpr, LOW: tl.constexpr,
):  # fmt: skip
    """[rows, PLACES] int32, with each code from bit LOW on. Above a float's code is its sign."""
    ROWS: tl.constexpr = row.shape[0]
    if CODES == "int8" or CODES == "e4m3" or CODES == "e5m2":
        place = tl.arange(0, PLACES)[None, :]
        inside = is_row[:, None] & (first_block + place // _BLOCK < num_blocks)
        at = codes + (row[:, None] * num_blocks + first_block) * _BLOCK + place
        fields = tl.load(at, inside, 0).to(tl.int32) << LOW
    else:
        word = tl.arange(0, PLACES // 8)[None, :]
        inside = is_row[:, None] & (first_block + word // 8 < num_blocks)
        words = tl.load(codes + (row[:, None] * num_blocks + first_block) * 8 + word, inside, 0)
        words = tl.reshape(words, [ROWS, PLACES // _BLOCK, 1, 8])
        own = 4 * tl.arange(0, 8)[None, None, :, None]
        if CODES == "e2m1":
            fields = words << (28 - own) >> (28 - LOW)
        else:  # one of these shifts is by 0, which the compiler knows for each register
            fields = words << tl.maximum(LOW - own, 0) >> tl.maximum(own - LOW, 0)
        fields = tl.reshape(fields, [ROWS, PLACES])
    return fields


@triton.jit
def _load_values(
    codes, row, is_row, first_block, num_blocks, CODES: tl.constexpr, PLACES: tl.constexpr
):
    """A 4-bit integer comes out raised by 16, and an 8-bit one by 256. A small float keeps its
    exponent's bits, and so comes out lowered by the difference of the biases."""
    if CODES == "int4":
        LOW: tl.constexpr = 19
        KEPT: tl.constexpr = 0x00780000
    elif CODES == "e2m1":
        LOW: tl.constexpr = 22
        KEPT: tl.constexpr = _SIGN | 0x01C00000
    elif CODES == "e4m3":
        LOW: tl.constexpr = 20
        KEPT: tl.constexpr = _SIGN | 0x07F00000
    elif CODES == "e5m2":
        LOW: tl.constexpr = 21
        KEPT: tl.constexpr = _SIGN | 0x0FE00000
    else:
        LOW: tl.constexpr = 3 if CODES == "iq4" else 15
        KEPT: tl.constexpr = 0x007F8000
    fields = _load_fields(codes, row, is_row, first_block, num_blocks, CODES, PLACES, LOW)
    if CODES == "iq4":
        levels = tl.where((fields & 64) != 0, _IQ4_HIGH, _IQ4_LOW)
        fields = (levels >> (fields & 56)).to(tl.int32) << 15
    bits = fields & KEPT
    if KEPT > 0:
        bits |= 0x41800000 if CODES == "int4" else 0x43800000
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def load_quantized(
    codes,
    scales,
    shifts,
    row,
    is_row,
    first_block,
    num_stored,
    num_blocks,
    CODES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SHIFT: tl.constexpr,
    PLACES: tl.constexpr,
):
    """[rows, PLACES] float32, without the factors. `row` is int64. What lies outside is finite."""
    ROWS: tl.constexpr = row.shape[0]
    RUN: tl.constexpr = GROUP_SIZE if GROUP_SIZE > 0 and GROUP_SIZE < PLACES else PLACES
    values = _load_values(codes, row, is_row, first_block, num_blocks, CODES, PLACES)
    values = tl.reshape(values, [ROWS, PLACES // RUN, RUN])
    if GROUP_SIZE:
        place = first_block * _BLOCK + tl.arange(0, PLACES // RUN)[None, :] * RUN
        at = (place // GROUP_SIZE).to(tl.int64) * num_stored + row[:, None]
        inside = is_row[:, None] & (place < num_blocks * _BLOCK)
        scale = tl.load(scales + at, inside, 0)[:, :, None]
        if SHIFT is not None:
            shift = tl.load(shifts + at, inside, 0).to(tl.float32)[:, :, None]
    if CODES == "e2m1":
        values *= ((scale.to(tl.int32) << 20) + _SCALE_BYTE_BITS).to(tl.float32, bitcast=True)
    elif CODES == "e4m3" or CODES == "e5m2":
        RAISE: tl.constexpr = 2.0**120 if CODES == "e4m3" else 2.0**112
        if GROUP_SIZE:
            values *= scale.to(tl.float32) * RAISE
        else:
            values *= RAISE
    else:
        RAISED: tl.constexpr = 16.0 if CODES == "int4" else 256.0
        zero = shift + RAISED if SHIFT == "zeros" else 1.5 * RAISED
        if GROUP_SIZE:
            scale = scale.to(tl.float32)
            bias = -zero * scale
            if SHIFT == "offsets":
                bias += shift
            values = values * scale + bias
        else:
            values -= zero
    return tl.reshape(values, [ROWS, PLACES])


def dequantize(
    stored: Stored, rows: torch.Tensor | range, width: int, dtype: torch.dtype
) -> torch.Tensor:
    """The first `width` places of those rows."""
    out = stored.codes.new_empty((len(rows), width), dtype=dtype)
    is_range = isinstance(rows, range)
    _dequantize[(ceil_div(len(rows), _TILE_ROWS), ceil_div(width, _TILE_PLACES))](
        out=out,
        ids=None if is_range else rows,
        first_row=rows[0] if is_range else 0,
        num_rows=len(rows),
        width=width,
        ROWS=_TILE_ROWS,
        PLACES=_TILE_PLACES,
        **stored.arguments,
    )
    return out


@triton.jit(do_not_specialize=["first_row", "num_rows", "num_blocks"])
def _dequantize(
    out,
    ids,
    codes,
    factors,
    scales,
    shifts,
    first_row,
    num_rows,
    width,
    num_stored,
    num_blocks,
    CODES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SHIFT: tl.constexpr,
    ROWS: tl.constexpr,
    PLACES: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_row = index < num_rows
    row = first_row + index if ids is None else tl.load(ids + index, is_row, 0).to(tl.int64)
    first_block = tl.program_id(1) * (PLACES // _BLOCK)
    values = load_quantized(
        codes, scales, shifts, row, is_row, first_block, num_stored, num_blocks,
        CODES, GROUP_SIZE, SHIFT, PLACES,
    )  # fmt: skip
    values *= tl.load(factors + row, is_row, 0.0)[:, None]
    place = tl.program_id(1) * PLACES + tl.arange(0, PLACES)[None, :]
    inside = is_row[:, None] & (place < width)
    tl.store(out + index[:, None] * width + place, values.to(out.dtype.element_ty), inside)
