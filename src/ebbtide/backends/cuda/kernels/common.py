"""What several kernels use."""

import os

import triton
import triton.language as tl

# Fused multiply-adds are Triton's default up to 3.9, which warns that it will change.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

# Whether kernels run in NumPy on the CPU. Triton reads TRITON_INTERPRET as it is imported.
INTERPRETED = bool(triton.knobs.runtime.interpret)
_WIDEN_PRODUCTS = tl.constexpr(INTERPRETED)


# Triton's own versions of these two cost microseconds a call on the host.
def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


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
