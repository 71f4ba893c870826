"""What several kernels use."""

import math
import os
from typing import NamedTuple

import triton
import triton.language as tl

# Fused multiply-adds are Triton's default up to 3.9, which warns that it will change.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

# Whether kernels run in NumPy on the CPU. Triton reads TRITON_INTERPRET as it is imported.
INTERPRETED = bool(triton.knobs.runtime.interpret)
_WIDEN_PRODUCTS = tl.constexpr(INTERPRETED)

LEAST_DOT_SIZE = 16  # that the tensor cores multiply
MAX_HEAD_SIZE = 512  # in attention
LOG2_E = tl.constexpr(math.log2(math.e))
# Below any score. Minus infinity would make NaN of a query that has not yet seen a position.
NO_SCORE = tl.constexpr(-1e30)
_ELEMENTWISE_TILE = 1024


# Triton's own versions of these two cost microseconds a call on the host.
def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def dot_size(at_least: int) -> int:
    """A side of a tile that `dot` takes."""
    return max(power_of_two(at_least), LEAST_DOT_SIZE)


class ElementwiseTiles(NamedTuple):
    grid: tuple[int, int]
    rows: int
    columns: int


def elementwise_tiles(num_rows: int, width: int) -> ElementwiseTiles:
    """For a kernel that needs no whole row. Narrow rows go several at a time."""
    columns = min(power_of_two(width), _ELEMENTWISE_TILE)
    rows = _ELEMENTWISE_TILE // columns
    return ElementwiseTiles((ceil_div(num_rows, rows), ceil_div(width, columns)), rows, columns)


@triton.jit
def dot(left, right, total):
    if _WIDEN_PRODUCTS:  # the interpreter would multiply bf16's bit patterns as integers
        left = left.to(tl.float32)
        right = right.to(tl.float32)
    return tl.dot(left, right, total)


@triton.jit
def tanh(x):
    """Within 2e-7, which is all that a cap needs. The interpreter lacks libdevice's."""
    decay = tl.exp(-2.0 * tl.abs(x))
    magnitude = (1.0 - decay) / (1.0 + decay)
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        result = x / (1.0 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        result = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is the logistic function of 2y
        result = x / (1.0 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "relu2":
        result = tl.maximum(x, 0.0) * x
    else:
        tl.static_assert(ACTIVATION == "relu")
        result = tl.maximum(x, 0.0)
    return result
