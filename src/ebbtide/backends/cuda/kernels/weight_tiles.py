"""How a matrix lies in the GPU's memory, and how a kernel turns a tile of it into floats.

A quantised weight is factor * (scale * (code - zero point) + offset). Each output has a factor, a
power of two that brings its scales to at most 1, where a small type holds them exactly. A row has
a place for each input, padded to whole blocks.

Codes of under 8 bits lie in planes of 4, 2 and 1 bits: those of 3, 5 and 6 bits have two. A plane's
block is eight words of eight fields. Field p of word w is place 8 * p + w, so that the words which
a thread loads hold the inputs that its tensor core takes.

Codes become floats by moving bits, since sm_80 has no small floats and converts integers slowly.
"""

from typing import Literal, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import ceil_div

Codes: TypeAlias = Literal[
    "float", "int2", "int3", "int4", "int5", "int6", "int8", "e2m1", "e4m3", "e5m2", "iq4"
]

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


class Format(NamedTuple):
    codes: Codes
    num_places: int  # in a row; floats have no padding
    group_size: int = 0  # places that share a scale: 16, 32, 64 or a multiple of 128. 0: no scales.
    shift: Literal["zeros", "offsets"] | None = None  # without zeros, the middle code is zero
    is_gathered: bool = False  # place i is not input i

    @property
    def bits(self) -> int:
        return {"float": 16, "e2m1": 4, "e4m3": 8, "e5m2": 8}.get(self.codes) or int(self.codes[-1])

    @property
    def planes(self) -> tuple[int, ...]:
        """The bits of each, from the lowest."""
        return tuple(width for width in (8, 4, 2, 1) if self.bits & width)

    def plane_layout(self, width: int) -> tuple[int, torch.dtype]:
        """The words in a row of the plane of that many bits, and their type."""
        if width == 8:
            return self.num_places, torch.int8
        return self.num_places // 8, {4: torch.int32, 2: torch.int16, 1: torch.int8}[width]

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
    codes: torch.Tensor  # [rows, places] floats, or [rows, words] of the lowest plane
    factors: torch.Tensor | None = None  # [rows] float32
    scales: torch.Tensor | None = None  # [groups, rows]
    shifts: torch.Tensor | None = None  # [groups, rows] float16
    high_bits: torch.Tensor | None = None  # [rows, words] of the second plane

    @property
    def arguments(self) -> dict[str, object]:
        """As the kernels name them."""
        return {
            "codes": self.codes,
            "high_bits": self.high_bits,
            "factors": self.factors,
            "scales": self.scales,
            "shifts": self.shifts,
            "num_stored": self.codes.shape[0],
            "num_blocks": ceil_div(self.format.num_places, BLOCK),
            "CODES": self.format.codes,
            "BITS": self.format.bits,
            "GROUP_SIZE": self.format.group_size,
            "SHIFT": self.format.shift,
        }


@triton.jit
def _load_plane(
    plane, block, is_row, blocks_left,
    WIDTH: tl.constexpr, LOW: tl.constexpr, IS_FLOAT: tl.constexpr, PLACES: tl.constexpr,
):  # fmt: skip
    """[rows, PLACES] int32, with each field from bit LOW on. A float's sign moves to the top."""
    ROWS: tl.constexpr = block.shape[0]
    WORDS: tl.constexpr = _BLOCK if WIDTH == 8 else 8  # in a block
    word = tl.arange(0, PLACES // _BLOCK * WORDS)[None, :]
    inside = is_row[:, None] & (word // WORDS < blocks_left)
    words = tl.load(plane + block[:, None] * WORDS + word, inside, 0).to(tl.int32)
    if WIDTH == 8:
        fields = words << LOW
    else:
        words = tl.reshape(words, [ROWS, PLACES // _BLOCK, 1, 8])
        own = WIDTH * tl.arange(0, 8)[None, None, :, None]
        if IS_FLOAT:
            fields = words << (32 - WIDTH - own) >> (32 - WIDTH - LOW)
        else:  # one of these shifts is by 0, which the compiler knows for each register
            fields = words << tl.maximum(LOW - own, 0) >> tl.maximum(own - LOW, 0)
        fields = tl.reshape(fields, [ROWS, PLACES])
    if IS_FLOAT:
        return fields & (_SIGN | (1 << WIDTH - 1) - 1 << LOW)
    else:
        return fields & ((1 << WIDTH) - 1 << LOW)


@triton.jit
def _load_values(
    codes, high_bits, block, is_row, blocks_left,
    CODES: tl.constexpr, BITS: tl.constexpr, PLACES: tl.constexpr,
):  # fmt: skip
    """An integer of n bits comes out raised by 2 ** n. A small float keeps its exponent's bits,
    and so comes out lowered by the difference of the biases."""
    if CODES == "e2m1" or CODES == "e4m3" or CODES == "e5m2":
        LOW: tl.constexpr = 22 if CODES == "e2m1" else 20 if CODES == "e4m3" else 21
        bits = _load_plane(codes, block, is_row, blocks_left, BITS, LOW, True, PLACES)
    elif CODES == "iq4":
        fields = _load_plane(codes, block, is_row, blocks_left, 4, 3, False, PLACES)
        levels = tl.where(fields >= 64, _IQ4_HIGH, _IQ4_LOW) >> (fields & 56)
        bits = (levels.to(tl.int32) & 255) << 15 | 127 + 8 << 23
    else:
        HIGH: tl.constexpr = 0 if high_bits is None else 2 if BITS == 6 else 1
        bits = _load_plane(codes, block, is_row, blocks_left, BITS - HIGH, 23 - BITS, False, PLACES)
        bits |= 127 + BITS << 23
        if HIGH:
            bits |= _load_plane(
                high_bits, block, is_row, blocks_left, HIGH, 23 - HIGH, False, PLACES
            )
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def load_quantized(
    codes, high_bits, scales, shifts, row, is_row, first_block, num_stored, num_blocks,
    CODES: tl.constexpr, BITS: tl.constexpr, GROUP_SIZE: tl.constexpr, SHIFT: tl.constexpr,
    PLACES: tl.constexpr,
):  # fmt: skip
    """[rows, PLACES] float32, without the factors. `row` is int64. What lies outside is finite."""
    ROWS: tl.constexpr = row.shape[0]
    RUN: tl.constexpr = GROUP_SIZE if GROUP_SIZE > 0 and GROUP_SIZE < PLACES else PLACES
    block, blocks_left = row * num_blocks + first_block, num_blocks - first_block
    values = _load_values(codes, high_bits, block, is_row, blocks_left, CODES, BITS, PLACES)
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
        RAISED: tl.constexpr = 256.0 if CODES == "iq4" else 2.0**BITS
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
    high_bits,
    factors,
    scales,
    shifts,
    first_row,
    num_rows,
    width,
    num_stored,
    num_blocks,
    CODES: tl.constexpr,
    BITS: tl.constexpr,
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
        codes, high_bits, scales, shifts, row, is_row, first_block, num_stored, num_blocks,
        CODES, BITS, GROUP_SIZE, SHIFT, PLACES,
    )  # fmt: skip
    values *= tl.load(factors + row, is_row, 0.0)[:, None]
    place = tl.program_id(1) * PLACES + tl.arange(0, PLACES)[None, :]
    inside = is_row[:, None] & (place < width)
    tl.store(out + index[:, None] * width + place, values.to(out.dtype.element_ty), inside)
