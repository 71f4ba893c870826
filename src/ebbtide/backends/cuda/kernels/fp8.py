"""FP8 (e4m3) in int8 tensors, by integer arithmetic: GPUs before sm_89 have no such type."""

import triton
import triton.language as tl

FLOAT16_MAX = tl.constexpr(65504.0)
WIDENED_UNIT = 256.0  # what 1 stands for in the result of `widen_e4m3`


@triton.jit
def widen_e4m3(codes):
    """Exactly, as float16 in `WIDENED_UNIT`s: the bits only move, those of subnormals too."""
    # The shift leaves a copy of the sign in the exponent's first bit.
    return ((codes.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True)


@triton.jit
def round_to_e4m3(x):
    """From float32 to the nearest, ties to even. Anything larger becomes the largest, 448."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # Beside 2 ** 14, float32's last bit is worth 2 ** -9, as e4m3's is below 2 ** -6.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.int8)
