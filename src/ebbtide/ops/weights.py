"""Descriptions of the weights that ops use. One that is used twice is stored once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from ebbtide.types.arrays import Float32Array
from ebbtide.types.quantized import TensorSource

# "gelu" is the exact one, with the error function. "relu2" is the square of ReLU.
Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]

# What a matrix is for, which decides how far it may be quantised.
Role: TypeAlias = Literal[
    "qkv",
    "attention_output",
    "mlp_up",
    "mlp_down",
    "vocabulary",
    "positions",
    "router",
    "pooler",
    "tower",
    "other",
]
# In SmolLM2-360M, these cause nearly four fifths of the error of 4 bits with half of the weights.
SENSITIVE_ROLES: tuple[Role, ...] = ("qkv", "mlp_down", "vocabulary")
# Rounding a router changes the choice of experts. Rounding positions saves no reads, and rounding
# what follows an encoder's pooling saves next to nothing.
# A vision tower is a small part of its model, and its activations have outliers.
UNQUANTIZED_ROLES: tuple[Role, ...] = ("router", "positions", "pooler", "tower")


class ShardAxis(NamedTuple):
    """How tensor parallelism cuts a matrix. A cut along the inputs calls for an all-reduce.

    A matrix along "sums" stays whole, but multiplies what the ranks have yet to add up.
    """

    along: Literal["outputs", "inputs", "sums"]
    num_heads: tuple[int, ...] = ()  # of each part, if cuts must fall between heads


class VocabShard(NamedTuple):
    """Rank r has the tokens from `bounds[r]` to `bounds[r + 1]`. Rank 0 has most, and samples."""

    rank: int
    bounds: tuple[int, ...]

    @property
    def tokens(self) -> range:
        return range(self.bounds[self.rank], self.bounds[self.rank + 1])


@dataclass(frozen=True, eq=False)
class Linear:
    """Matrices of [outputs, inputs], stacked along the outputs."""

    parts: tuple[TensorSource, ...]
    biases: tuple[TensorSource, ...] = ()  # one for each part, or none
    activation: Activation | None = None  # after the bias; such a product takes no residual
    gated: bool = False  # the parts are gate and up, and the result is activation(gate) * up
    role: Role = "other"
    shard_axis: ShardAxis | None = None  # None: whole on every rank
    vocab_shard: VocabShard | None = None  # set once a vocabulary has been cut

    @property
    def num_inputs(self) -> int:
        return self.parts[0].shape[1]

    @property
    def num_outputs(self) -> int:
        """After any gating."""
        return sum(part.shape[0] for part in self.parts) // (2 if self.gated else 1)

    @property
    def num_weights(self) -> int:
        return sum(math.prod(part.shape) for part in self.parts)


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm, or LayerNorm if it has a bias."""

    weight: TensorSource
    epsilon: float
    bias: TensorSource | None = None
    offset: float = 0.0  # added to the weight in float32: Gemma stores its weights less one


@dataclass(frozen=True, eq=False)
class Parameter:
    """Vectors or small matrices, stacked along the first axis, and never rounded to bf16.

    They are read with `weights.views.read_floats`.
    """

    parts: tuple[TensorSource, ...]
    shard_axis: ShardAxis | None = None  # along the outputs, which are the first axis
    convert: Callable[[Float32Array], Float32Array] | None = None  # of each value alone

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])


Weight: TypeAlias = Linear | Norm | Parameter


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates element i of a head with element i + len(frequencies). Layers should share one.

    Elements from 2 * len(frequencies) on are neither rotated nor scaled.
    """

    frequencies: Float32Array  # radians a position, at most head_size / 2 of them
    scale: float = 1.0  # multiplies the cosines and sines
    # For M-RoPE: the column of a step's `rope_positions` that each frequency turns by. Without
    # these or those, it turns by the token's place in its sequence.
    axes: tuple[int, ...] = ()
