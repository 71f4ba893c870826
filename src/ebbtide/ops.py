"""The seam between models and backends: what a model may call, and what a backend provides.

A model only describes its weights. A backend reads them in its own layout when it is told to load,
so a model can be sized, unloaded and loaded again without being rebuilt.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, TypeAlias, TypeVar

from ebbtide.types.arrays import Bf16Array, BoolArray, Float32Array
from ebbtide.types.cache import CacheSpec
from ebbtide.types.step import Span, StepBatch, StepResult

# A backend's handle on [rows, width] values. A model passes it on and never looks inside.
Tensor = TypeVar("Tensor")


class TensorSource(Protocol):
    """A tensor of a checkpoint, not yet read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, start: int, stop: int) -> Bf16Array:
        """Returns [start:stop] of the first axis, contiguous. Threads may call this at once."""


# "gelu" is the exact one, with the error function.
Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu"]

# What a matrix is for, which is all that sharding and quantisation need to know of the model.
Role: TypeAlias = Literal[
    "qkv",  # three parts, each with its heads along the outputs
    "attention_output",  # the query heads are along the inputs
    "mlp_up",  # the MLP's columns are along the outputs, as in a GatedLinear
    "mlp_down",  # the MLP's columns are along the inputs
    "vocabulary",  # an output for each token
    "positions",  # an output for each position
    "router",  # an output for each expert
    "other",
]


@dataclass(frozen=True)
class Share:
    """One rank's part of a vocabulary. Rank r has the tokens from `bounds[r]` to `bounds[r + 1]`.

    Rank 0 has the most, and is the one that samples.
    """

    rank: int
    bounds: tuple[int, ...]

    @property
    def tokens(self) -> range:
        return range(self.bounds[self.rank], self.bounds[self.rank + 1])


@dataclass(frozen=True, eq=False)
class Linear:
    """Matrices of [outputs, inputs], stacked along the outputs. Used twice, it is stored once."""

    parts: tuple[TensorSource, ...]
    biases: tuple[TensorSource, ...] = ()  # one for each part, or none
    activation: Activation | None = None  # after the bias; such a product takes no residual
    role: Role = "other"
    share: Share | None = None  # of a vocabulary that is split over ranks

    @property
    def may_be_quantized(self) -> bool:
        """Rounding a router changes the choice of experts. Rounding positions saves no reads."""
        return self.role not in ("router", "positions")


@dataclass(frozen=True, eq=False)
class GatedLinear:
    """activation(gate(x)) * up(x). The MLP's columns are along the outputs."""

    gate: TensorSource
    up: TensorSource
    biases: tuple[TensorSource, ...] = ()  # the gate's and the up's, or none
    activation: Activation = "silu"


@dataclass(frozen=True, eq=False)
class Expert:
    gate_up: GatedLinear
    down: Linear


@dataclass(frozen=True, eq=False)
class Mixture:
    """Each row takes the `top_k` experts that the router scores highest, ties to the lower index.

    Their results are weighted by the softmax of the scores, and summed in a fixed order.
    """

    router: Linear
    experts: tuple[Expert, ...]  # all of one shape and activation, with no biases
    top_k: int
    renormalize: bool  # whether the softmax is over the chosen experts alone, or over all


@dataclass(frozen=True, eq=False)
class RmsNorm:
    weight: TensorSource
    epsilon: float
    offset: float = 0.0  # added to the weight in float32: Gemma stores its weights less one


@dataclass(frozen=True, eq=False)
class LayerNorm:
    weight: TensorSource
    bias: TensorSource
    epsilon: float


Norm: TypeAlias = RmsNorm | LayerNorm


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns element i of a head with element i + len(frequencies). Layers should share one.

    Elements from 2 * len(frequencies) on are neither turned nor scaled.
    """

    frequencies: Float32Array  # radians a position, at most head_size / 2 of them
    scale: float = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's causal attention. Its KV heads, head size and window are its cache group's."""

    num_heads: int
    scale: float  # multiplies the scores
    rope: Rope | None
    group: int  # index into the model's `cache_specs`
    layer: int  # index within that group
    score_cap: float | None = None  # a scaled score s becomes cap * tanh(s / cap)
    # Both or neither, with one epsilon. Each head is normed alone, before RoPE.
    query_norm: RmsNorm | None = None
    key_norm: RmsNorm | None = None


class Ops(Protocol[Tensor]):
    """Rows are the step's tokens, or its output rows after `output_rows` or `outputs_only`.

    The results of `norm`, `gated_linear`, `attention` and a `linear` with an activation only feed
    products, so a backend may round them. Any other tensor may go anywhere.
    """

    def embed(self, table: Linear, scale: float = 1.0) -> Tensor:
        """Looks up the step's tokens, and multiplies by `scale`. Outside a share they are zeros."""

    def add_positions(self, x: Tensor, table: Linear) -> Tensor:
        """Adds the table's row for each token's position, and may overwrite `x`."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def post_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """A norm that yields the residual stream: adds `residual` to it, and may overwrite that."""

    def linear(self, x: Tensor, weight: Linear, residual: Tensor | None = None) -> Tensor:
        """Adds `residual` if it is given, and may overwrite it."""

    def gated_linear(self, x: Tensor, weight: GatedLinear) -> Tensor: ...

    def experts(self, x: Tensor, mixture: Mixture, residual: Tensor | None = None) -> Tensor:
        """Adds `residual` if it is given, and may overwrite it."""

    def attention(self, qkv: Tensor, layer: Attention, outputs_only: bool = False) -> Tensor:
        """Norms and turns Q and K, writes K and V to the cache, and attends. `qkv` is used up.

        With `outputs_only` every row's K and V are still written, but only output rows attend.
        """

    def output_rows(self, x: Tensor) -> Tensor:
        """Keeps the rows whose logits are needed."""

    def head(self, x: Tensor, weight: Linear, cap: float | None = None) -> None:
        """Ends the pass: turns the output rows into logits and hands them to the sampler.

        With `cap`, a logit l becomes cap * tanh(l / cap). The logits of shares are gathered first.
        """


class RankOps(Ops[Tensor], Protocol[Tensor]):
    """What a backend's ops also have, for one rank's part of a split model."""

    def sum_over_ranks(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Gives every rank the same sum of their `x`. Adds `residual`, and may overwrite both."""


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def cache_specs(self) -> Sequence[CacheSpec]: ...

    @property
    def weight_files(self) -> Sequence[Path]:
        """What the weights are read from. Empty if they are random, or were not located."""

    def forward(self, ops: Ops[Tensor]) -> None:
        """Makes the same calls every time, so a backend may record them once."""


class Runner(Protocol):
    """Runs a model and its sampler. Results are collected in the order of submission."""

    @property
    def overlaps(self) -> bool:
        """Whether a step may be submitted while one other has not been collected."""

    def submit(self, batch: StepBatch) -> None: ...

    def collect(self) -> StepResult: ...

    def load_weights(self) -> None: ...

    def unload_weights(self) -> None:
        """Gives the weights' memory back. No step may run until `load_weights`."""

    def release_scratch(self) -> None:
        """Gives back the memory that only a running step needs. The next step takes it again."""

    def forget_samplers(self, slots: Sequence[int]) -> None:
        """Gives back what these slots' samplers hold. Each must get a new one before it draws."""

    def set_known_tokens(self, known: BoolArray) -> None:
        """Ids that are false here, or past its end, are never drawn nor listed among the best."""

    def start_profile(self) -> None: ...

    def stop_profile(self) -> list[Span]:
        """Returns a span for each op that ran since `start_profile`, named by its kind."""
