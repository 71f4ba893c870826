"""The ops that keep a state of a fixed size for each sequence, in place of keys and values.

Each reads the result of one product, whose parts stand side by side in the order that the op names,
and uses it up. All that follows is in float32, one token after another.

The causal convolution works on each channel alone: with the taps w[0..n-1], row t becomes
bias + w[0] * x[t-n+1] + ... + w[n-1] * x[t], and rows before the sequence's first are zeros.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from ebbtide.ops.trace import Op
from ebbtide.ops.weights import Parameter
from ebbtide.types.cache import RecurrentStateSpec
from ebbtide.types.sizes import FLOAT_BYTES, round_up

_LINE_FLOATS = 16  # each part of a state is padded to whole cache lines


@dataclass(frozen=True)
class StateShape:
    """A state is the convolution's last inputs, and a matrix [key_size, value_size] for each head.

    Value head h goes with key head h // (num_heads // num_key_heads). Mamba2 calls a key head a
    group, and `key_size` the state size. A convolution alone is one head with no keys.
    """

    conv_size: int  # taps
    value_size: int
    num_heads: int = 1
    key_size: int = 0
    num_key_heads: int = 0

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.num_heads * self.value_size

    @property
    def num_channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.key_width + self.value_width

    @property
    def cache(self) -> RecurrentStateSpec:
        """Of one layer. csrc/kernels/recurrent/recurrent_layer.h has the layout."""
        channels, keys, values, decays = (
            round_up(size, _LINE_FLOATS)
            for size in (self.num_channels, self.key_size, self.value_size, self.num_heads)
        )
        state = (self.conv_size - 1) * channels + self.num_heads * keys * values
        draft_row = channels
        if keys:
            draft_row += self.num_key_heads * keys + self.num_heads * values + decays
        return RecurrentStateSpec(1, FLOAT_BYTES * state, FLOAT_BYTES * draft_row)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Recurrent(Op):
    """It yields all of the step's rows. In a last layer, `OutputRows` can follow it."""

    only_feeds_products = True
    projected: Op
    shape: StateShape
    conv: Parameter  # [channels, conv_size], with the channels in their order in `projected`
    conv_bias: Parameter | None = None  # [channels]
    group: int = 0  # index into the model's `cache_specs`
    layer: int = 0  # index within that group

    @cached_property
    def width(self) -> int:
        return self.shape.value_width

    @property
    def cache(self) -> RecurrentStateSpec:
        return self.shape.cache

    @property
    def operations(self) -> int:
        """For one row, in the roofline."""
        return 2 * self.shape.conv_size * self.shape.num_channels

    def sharded(self, num_ranks: int) -> Self:
        """With fewer key heads than ranks, neighbouring ranks have the same one."""
        shape = replace(
            self.shape,
            num_heads=self.shape.num_heads // num_ranks,
            num_key_heads=max(self.shape.num_key_heads // num_ranks, 1),
        )
        return replace(self, shape=shape)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ShortConv(Recurrent):
    """LFM2's gated convolution. `projected` is B, C and x, and the result is C * conv(B * x).

    For tensor parallelism, each channel counts as a head in the weights' `ShardAxis`.
    """

    name = "short convolution"

    def sharded(self, num_ranks: int) -> Self:
        return replace(self, shape=replace(self.shape, value_size=self.width // num_ranks))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GatedDeltaNet(Recurrent):
    """`projected` is q, k, v, z, b and a; the last two have one value for each head.

    q, k and v go through the convolution and SiLU. Each head of q and of k is then divided by
    sqrt(its sum of squares + 1e-6), and q also by sqrt(key_size). For each head, with its matrix S:

        S = S * exp(decay_rates * softplus(a + step_bias))
        S = S + outer(k, sigmoid(b) * (v - k @ S))
        result = rms_norm(q @ S) * norm_weight * silu(z)
    """

    name = "gated delta net"
    decay_rates: Parameter  # [heads] -exp(A_log)
    step_bias: Parameter  # [heads] dt_bias
    norm_weight: Parameter  # [value_size], the same for every head
    epsilon: float  # of the RMS norm

    @property
    def operations(self) -> int:
        return super().operations + 7 * self.shape.key_size * self.width


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Mamba2(Recurrent):
    """`projected` is z, x, B, C and dt; the last has one value for each head.

    x, B and C go through the convolution and SiLU. For each head, with its matrix S:

        step = clamp(softplus(dt + step_bias), *step_limits)
        S = S * exp(decay_rates * step) + outer(B, step * x)
        y = (C @ S + skip * x) * silu(z)

    The result is rms_norm(y) * norm_weight, where the heads of one group are normed together.
    """

    name = "mamba2"
    decay_rates: Parameter  # [heads] -exp(A_log)
    step_bias: Parameter  # [heads] dt_bias
    skip: Parameter  # [heads] D
    norm_weight: Parameter  # [heads * value_size]
    epsilon: float  # of the RMS norm
    step_limits: tuple[float, float] = (0.0, math.inf)
    ranks_per_group: int = 1  # set by sharding; above 1, the ranks add up the norm's squares

    @property
    def operations(self) -> int:
        return super().operations + 5 * self.shape.key_size * self.width

    def sharded(self, num_ranks: int) -> Self:
        ranks_per_group = max(num_ranks // self.shape.num_key_heads, 1)
        return replace(super().sharded(num_ranks), ranks_per_group=ranks_per_group)
