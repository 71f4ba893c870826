"""GGUF's tensor types, and how the blocks of the quantised ones unpack into codes and scales.

Each unpacks exactly, into the narrowest groups that a kernel takes. Where no kernel of 2 to 6 bits
holds a type, it unpacks into 8 bits, which a backend rounds again.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ebbtide.types.arrays import Float32Array
from ebbtide.types.quantized import GroupFormat
from ebbtide.weights import mxfp4
from ebbtide.weights.gguf import codebooks
from ebbtide.weights.gguf.bit_fields import Blocks, Groups, Spans, bytes_of, floats_of, spread
from ebbtide.weights.stored import FLOAT_TYPES, TensorType

_Unpack: TypeAlias = Callable[[Blocks], Groups | Spans]

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _small_block(blocks: Blocks) -> Groups:
    """Q4_0, Q4_1, Q5_0 and Q5_1, which differ in whether they have a fifth bit and a minimum."""
    fields = blocks.dtype.names or ()
    codes, middle = spread(bytes_of(blocks, "low"), 4, run=16), 8
    if "high" in fields:
        fifth_bits = np.unpackbits(bytes_of(blocks, "high"), bitorder="little").view(np.uint64)
        codes |= (fifth_bits << np.uint64(4)).view(np.uint8)
        middle = 16
    scales = floats_of(blocks, "scale")
    if "minimum" not in fields:
        return codes, scales, None
    return codes, scales, floats_of(blocks, "minimum") + np.float32(middle) * scales


def _q8_0(blocks: Blocks) -> Groups:
    codes = bytes_of(blocks, "codes")
    codes ^= 0x80  # from two's complement
    return codes, floats_of(blocks, "scale"), None


def _q1_0(blocks: Blocks) -> Groups:
    is_positive = np.unpackbits(bytes_of(blocks, "codes"), bitorder="little")
    return 2 * is_positive + 7, floats_of(blocks, "scale").repeat(4), None


def _q2_0(blocks: Blocks) -> Groups:
    codes = spread(bytes_of(blocks, "codes"), 2, run=1) + 7
    return codes, floats_of(blocks, "scale").repeat(2), None


def _tq2_0(blocks: Blocks) -> Groups:
    codes = spread(bytes_of(blocks, "codes"), 2, run=32) + 7
    return codes, floats_of(blocks, "scale").repeat(8), None


def _tq1_0(blocks: Blocks) -> Groups:
    """A byte is a fraction of 256, whose digits in base 3 belong to as many runs of weights."""
    runs = []
    for field, num_digits in (("first", 5), ("second", 5), ("last", 4)):
        fractions = bytes_of(blocks, field).reshape(-1, blocks.dtype[field].itemsize)
        for _ in range(num_digits):
            runs.append((fractions > 85).view(np.uint8) + (fractions > 170))
            fractions *= 3  # which drops that digit
    return np.hstack(runs).reshape(-1) + 7, floats_of(blocks, "scale").repeat(8), None


def _q2_k(blocks: Blocks) -> Spans:
    """Sixteen groups, each with a 4-bit multiple of the block's scale and one of its depth."""
    codes = spread(bytes_of(blocks, "codes"), 2, run=32)
    multiples = bytes_of(blocks, "multiples")
    units = np.column_stack([floats_of(blocks, "scale"), -floats_of(blocks, "depth")])
    return codes, (multiples & 15).astype(np.float32), (multiples >> 4).astype(np.float32), units


def _q3_k(blocks: Blocks) -> Spans:
    codes = spread(bytes_of(blocks, "low"), 2, run=32)
    codes |= spread(bytes_of(blocks, "high"), 1, run=32, shift=2)
    multiples = _six_bit_multiples(blocks, low_run=8, high_run=4)
    return codes, multiples, None, floats_of(blocks, "scale")[:, None]


def _six_bit_multiples(blocks: Blocks, low_run: int, high_run: int) -> Float32Array:
    multiples = spread(bytes_of(blocks, "multiples_low"), 4, low_run)
    multiples |= spread(bytes_of(blocks, "multiples_high"), 2, high_run, shift=4)
    return (multiples.view(np.int8) - 32).astype(np.float32)


def _q4_k_or_q5_k(blocks: Blocks) -> Groups:
    """Eight groups, each with a 6-bit multiple of the block's scale and one of its depth."""
    codes, middle = spread(bytes_of(blocks, "low"), 4, run=32), 8
    if "high" in (blocks.dtype.names or ()):
        codes |= spread(bytes_of(blocks, "high"), 1, run=32, shift=4)
        middle = 16
    # The first four multiples of each kind have a byte each. The last four have their top two
    # bits above those, and the rest in a half of a shared byte.
    of_scale, of_depth, shared = bytes_of(blocks, "multiples").view("<u4").reshape(-1, 3).T

    def multiples(own: Any, halves: Any, field: str) -> Float32Array:
        last = (halves & 0x0F0F0F0F) | ((own >> 2) & 0x30303030)
        counts = np.stack([own & 0x3F3F3F3F, last], axis=1).view(np.uint8).reshape(-1)
        return counts * floats_of(blocks, field).repeat(8)

    scales = multiples(of_scale, shared, "scale")
    return codes, scales, np.float32(middle) * scales - multiples(of_depth, shared >> 4, "depth")


def _q6_k(blocks: Blocks) -> Groups:
    codes = spread(bytes_of(blocks, "low"), 4, run=64)
    codes |= spread(bytes_of(blocks, "high"), 2, run=32, shift=4)
    multiples = bytes_of(blocks, "multiples").view(np.int8)
    return codes, multiples * floats_of(blocks, "scale").repeat(16), None


def _mxfp4(blocks: Blocks) -> Groups:
    return bytes_of(blocks, "codes"), mxfp4.scales_of(bytes_of(blocks, "exponent")), None


def _nvfp4(blocks: Blocks) -> Groups:
    """Its scales are floats of 4 bits of exponent and 3 of fraction. llama.cpp reads NaN as 0."""
    codes, stored = bytes_of(blocks, "codes"), bytes_of(blocks, "scales")
    exponents, fractions = ((stored >> 3) & 15).view(np.int8), stored & 7
    eighths = np.where(exponents > 0, fractions + 8, 2 * fractions) * (stored != 0x7F)
    # Less the exponent's bias of 7, 3 for the eighths, and 1 since the levels are doubled.
    return codes, np.ldexp(eighths.astype(np.float32), exponents - 11), None


def _iq4(blocks: Blocks) -> Groups:
    """IQ4_NL, and IQ4_XS, in which eight groups share a scale."""
    scales = floats_of(blocks, "scale")
    if "multiples_low" in (blocks.dtype.names or ()):
        scales = _six_bit_multiples(blocks, low_run=1, high_run=1) * scales.repeat(8)
    return bytes_of(blocks, "codes"), scales, None


def _quantised(
    name: str,
    size: int,
    groups: GroupFormat,
    unpack: _Unpack,
    layout: str,
) -> TensorType:
    """`layout` has a block's fields in order: NAME:BYTES, or for a 16-bit float only its name."""
    parts = (field.partition(":") for field in layout.split())
    fields = [(field, f"V{num_bytes}" if num_bytes else "<f2") for field, _, num_bytes in parts]
    return TensorType(name, np.dtype(fields), size, groups, unpack)


_TWO, _THREE = GroupFormat(2, 16, True, span_blocks=4), GroupFormat(3, 16, False, span_blocks=4)
_IQ4 = GroupFormat(4, 32, False, _IQ4_LEVELS)
_FOUR, _FOUR_OFFSET = GroupFormat(4, 32, False), GroupFormat(4, 32, True)
_FIVE, _FIVE_OFFSET = GroupFormat(5, 32, False), GroupFormat(5, 32, True)
_SIX = GroupFormat(6, 16, False)
_EIGHT, _EIGHT_BY_16 = GroupFormat(8, 32, False), GroupFormat(8, 16, False)
_E2M1, _E2M1_BY_16 = (
    GroupFormat(4, 32, False, mxfp4.LEVELS),
    GroupFormat(4, 16, False, mxfp4.LEVELS),
)
_QUANTISED: dict[int, tuple[str, int, GroupFormat, _Unpack, str]] = {
    2: ("Q4_0", 32, _FOUR, _small_block, "scale low:16"),
    3: ("Q4_1", 32, _FOUR_OFFSET, _small_block, "scale minimum low:16"),
    6: ("Q5_0", 32, _FIVE, _small_block, "scale high:4 low:16"),
    7: ("Q5_1", 32, _FIVE_OFFSET, _small_block, "scale minimum high:4 low:16"),
    8: ("Q8_0", 32, _EIGHT, _q8_0, "scale codes:32"),
    10: ("Q2_K", 256, _TWO, _q2_k, "multiples:16 codes:64 scale depth"),
    11: ("Q3_K", 256, _THREE, _q3_k, "high:32 low:64 multiples_low:8 multiples_high:4 scale"),
    12: ("Q4_K", 256, _FOUR_OFFSET, _q4_k_or_q5_k, "scale depth multiples:12 low:128"),
    13: ("Q5_K", 256, _FIVE_OFFSET, _q4_k_or_q5_k, "scale depth multiples:12 high:32 low:128"),
    14: ("Q6_K", 256, _SIX, _q6_k, "low:128 high:64 multiples:16 scale"),
    16: ("IQ2_XXS", 256, _EIGHT, codebooks.iq2_xxs, "scale words:64"),
    17: ("IQ2_XS", 256, _EIGHT_BY_16, codebooks.iq2_xs, "scale words:64 multiples:8"),
    18: ("IQ3_XXS", 256, _SIX, codebooks.iq3_xxs, "scale indices:64 words:32"),
    19: ("IQ1_S", 256, _FOUR_OFFSET, codebooks.iq1_s, "scale indices:32 words:16"),
    20: ("IQ4_NL", 32, _IQ4, _iq4, "scale codes:16"),
    21: (
        "IQ3_S",
        256,
        _FOUR_OFFSET,
        codebooks.iq3_s,
        "scale indices:64 high:8 signs:32 multiples:4",
    ),
    22: (
        "IQ2_S",
        256,
        _EIGHT_BY_16,
        codebooks.iq2_s,
        "scale indices:32 signs:32 high:8 multiples:8",
    ),
    23: ("IQ4_XS", 256, _IQ4, _iq4, "scale multiples_high:2 multiples_low:4 codes:128"),
    29: ("IQ1_M", 256, _SIX, codebooks.iq1_m, "indices:32 high:16 words:8"),
    34: ("TQ1_0", 256, _FOUR, _tq1_0, "first:32 second:16 last:4 scale"),
    35: ("TQ2_0", 256, _FOUR, _tq2_0, "codes:64 scale"),
    39: ("MXFP4", 32, _E2M1, _mxfp4, "exponent:1 codes:16"),
    40: ("NVFP4", 64, _E2M1_BY_16, _nvfp4, "scales:4 codes:32"),
    41: ("Q1_0", 128, _FOUR, _q1_0, "scale codes:16"),
    42: ("Q2_0", 64, _FOUR, _q2_0, "scale codes:16"),
}

# By the number that a file gives.
TYPES = {
    **{0: FLOAT_TYPES["F32"], 1: FLOAT_TYPES["F16"], 30: FLOAT_TYPES["BF16"]},
    **{number: _quantised(*description) for number, description in _QUANTISED.items()},
}
UNSUPPORTED_TYPES = {
    4: "Q4_2, or the MXFP4 of Ollama's first gpt-oss files",
    **{5: "Q4_3", 9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"},
    **{31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 43: "F8_E4M3"},
}
