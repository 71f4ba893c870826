"""GGUF's tensor types, and how the blocks of the quantised ones unpack into codes and scales.

NumPy is slow on short inner loops. So each field is first gathered from all the blocks into one
flat array, and runs of codes are moved as single opaque items.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ebbtide.types.arrays import ByteArray, Float32Array
from ebbtide.types.quantized import GroupFormat
from ebbtide.weights import mxfp4
from ebbtide.weights.stored import FLOAT_TYPES, TensorType

_Blocks = np.typing.NDArray[np.void]
# Flat codes, scales and offsets, with the meaning that `GroupFormat` gives them.
_Groups = tuple[ByteArray, Float32Array, Float32Array | None]


def _bytes(blocks: _Blocks, field: str) -> ByteArray:
    return blocks[field].copy().view(np.uint8)


def _floats(blocks: _Blocks, field: str) -> Float32Array:
    return blocks[field].astype(np.float32)


def _spread(packed: ByteArray, bits: int, run: int, shift: int = 0) -> ByteArray:
    """Each `run` bytes hold several runs of codes, the first in their lowest `bits` bits.

    The codes come back a byte each, moved up by `shift` bits.
    """
    words = packed.view(np.uint64)
    mask = np.uint64(0x0101_0101_0101_0101 * (2**bits - 1))
    runs = np.empty((len(packed) // run, 8 // bits), f"V{run}")
    for index in range(8 // bits):
        codes = words >> np.uint64(index * bits)
        codes &= mask
        if shift:
            codes <<= np.uint64(shift)
        runs[:, index] = codes.view(runs.dtype)
    return runs.reshape(-1).view(np.uint8)


def _small_block(blocks: _Blocks) -> _Groups:
    """Q4_0, Q4_1, Q5_0 and Q5_1, which differ in whether they have a fifth bit and a minimum."""
    fields = blocks.dtype.names or ()
    codes, middle = _spread(_bytes(blocks, "low"), 4, run=16), 8
    if "high" in fields:
        fifth_bits = np.unpackbits(_bytes(blocks, "high"), bitorder="little").view(np.uint64)
        codes |= (fifth_bits << np.uint64(4)).view(np.uint8)
        middle = 16
    scales = _floats(blocks, "scale")
    if "minimum" not in fields:
        return codes, scales, None
    return codes, scales, _floats(blocks, "minimum") + np.float32(middle) * scales


def _q8_0(blocks: _Blocks) -> _Groups:
    codes = _bytes(blocks, "codes")
    codes ^= 0x80  # from two's complement
    return codes, _floats(blocks, "scale"), None


def _q4_k_or_q5_k(blocks: _Blocks) -> _Groups:
    """Eight groups, each with a 6-bit multiple of the block's scale and one of its depth."""
    codes, middle = _spread(_bytes(blocks, "low"), 4, run=32), 8
    if "high" in (blocks.dtype.names or ()):
        codes |= _spread(_bytes(blocks, "high"), 1, run=32, shift=4)
        middle = 16
    # The first four multiples of each kind have a byte each. The last four have their top two
    # bits above those, and the rest in a half of a shared byte.
    of_scale, of_depth, shared = _bytes(blocks, "multiples").view("<u4").reshape(-1, 3).T

    def multiples(own: Any, halves: Any, field: str) -> Float32Array:
        last = (halves & 0x0F0F0F0F) | ((own >> 2) & 0x30303030)
        counts = np.stack([own & 0x3F3F3F3F, last], axis=1).view(np.uint8).reshape(-1)
        return counts * _floats(blocks, field).repeat(8)

    scales = multiples(of_scale, shared, "scale")
    return codes, scales, np.float32(middle) * scales - multiples(of_depth, shared >> 4, "depth")


def _q6_k(blocks: _Blocks) -> _Groups:
    codes = _spread(_bytes(blocks, "low"), 4, run=64)
    codes |= _spread(_bytes(blocks, "high"), 2, run=32, shift=4)
    multiples = _bytes(blocks, "multiples").view(np.int8)
    return codes, multiples * _floats(blocks, "scale").repeat(16), None


def _mxfp4(blocks: _Blocks) -> _Groups:
    return _bytes(blocks, "codes"), mxfp4.scales_of(blocks["exponent"]), None


def _quantised(
    name: str, size: int, groups: GroupFormat, unpack: Callable[[_Blocks], _Groups], **fields: str
) -> TensorType:
    return TensorType(name, np.dtype(list(fields.items())), size, groups, unpack)


_HALF = "<f2"
_WITH_MINIMUM = {"scale": _HALF, "minimum": _HALF}
_WITH_DEPTH = {"scale": _HALF, "depth": _HALF, "multiples": "V12"}

# By the number that a file gives.
TYPES = {
    0: FLOAT_TYPES["F32"],
    1: FLOAT_TYPES["F16"],
    30: FLOAT_TYPES["BF16"],
    8: _quantised("Q8_0", 32, GroupFormat(8, 32, False), _q8_0, scale=_HALF, codes="V32"),
    2: _quantised("Q4_0", 32, GroupFormat(4, 32, False), _small_block, scale=_HALF, low="V16"),
    3: _quantised("Q4_1", 32, GroupFormat(4, 32, True), _small_block, **_WITH_MINIMUM, low="V16"),
    6: _quantised(
        "Q5_0", 32, GroupFormat(5, 32, False), _small_block, scale=_HALF, high="V4", low="V16"
    ),
    7: _quantised(
        "Q5_1", 32, GroupFormat(5, 32, True), _small_block, **_WITH_MINIMUM, high="V4", low="V16"
    ),
    12: _quantised("Q4_K", 256, GroupFormat(4, 32, True), _q4_k_or_q5_k, **_WITH_DEPTH, low="V128"),
    13: _quantised(
        "Q5_K", 256, GroupFormat(5, 32, True), _q4_k_or_q5_k, **_WITH_DEPTH, high="V32", low="V128"
    ),
    14: _quantised(
        "Q6_K",
        256,
        GroupFormat(6, 16, False),
        _q6_k,
        low="V128",
        high="V64",
        multiples="V16",
        scale=_HALF,
    ),
    39: _quantised(
        "MXFP4", 32, GroupFormat(4, 32, False, mxfp4.LEVELS), _mxfp4, exponent="u1", codes="V16"
    ),
}
UNSUPPORTED_TYPES = {
    **{4: "Q4_2", 5: "Q4_3", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K", 15: "Q8_K"},
    **{16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S"},
    **{22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"},
    **{29: "IQ1_M", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0"},
    **{40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"},
}
