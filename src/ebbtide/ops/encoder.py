"""The seam for models that keep no cache and sample nothing: embedders, rerankers, vision towers.

An encoder is a traced list of ops over the rows of several whole sequences, packed end to end with
no padding. Besides the ops here it may use `Embed`, `AddPositions`, `PreNorm`, `PostNorm`, `MatMul`
and `Scale`. A LayerNorm after a residual sum is `PostNorm(MatMul(..., residual=x), norm)`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, TypeAlias

from ebbtide.ops.trace import Op, trace
from ebbtide.ops.weights import Activation, Linear, Norm, Parameter, Rope
from ebbtide.types.arrays import Float32Array, Int32Array
from ebbtide.types.dtype import Dtype
from ebbtide.types.step import Span

# Names in `EncoderBatch.inputs`. An op may name others.
TOKENS = "tokens"  # [rows], for `Embed`
POSITIONS = "positions"  # [rows], for `AddPositions` and RoPE; by default 0, 1, ... in a sequence
GRID = "grid"  # [rows, axes], for a `Rope` that has axes

# "mean_sqrt_len" is the sum over the root of the count. "weighted_mean" weighs row i by i + 1.
PoolKind: TypeAlias = Literal["cls", "last", "mean", "max", "mean_sqrt_len", "weighted_mean"]

PER_SEQUENCE = 0  # see `Encoder.rows_per_result`


@dataclass(frozen=True, eq=False, repr=False)
class RowInput(Op):
    """The batch's float rows of that name, such as an image's patches."""

    name = "row input"
    key: str
    size: int

    @cached_property
    def width(self) -> int:
        return self.size


@dataclass(frozen=True, eq=False, repr=False)
class AddTableRows(Op):
    """Adds the table's rows that the batch names: token types, or positions on a grid."""

    name = "add table rows"
    residual: Op
    table: Linear
    ids: str  # an input of [rows], or of [rows, n] to add n rows of the table in order
    factors: str | None = None  # a float input of that shape, which multiplies them


class RelativeBias(NamedTuple):
    """Adds table[buckets[reach + d], head] to a scaled score, where d is the key's row less the
    query's, held within the reach. Layers should share one."""

    table: Parameter  # [buckets, heads]
    buckets: Int32Array  # [2 * reach + 1]


@dataclass(frozen=True, eq=False, repr=False)
class EncoderAttention(Op):
    """Norms Q, K and V, applies RoPE, and attends within each sequence. Uses `qkv` up."""

    name = "encoder attention"
    only_feeds_products = True
    qkv: Op  # all heads of Q, then of K, then of V
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float  # multiplies the scores
    causal: bool = False
    reach: int | None = None  # a query sees keys at most so many rows before or after its own
    rope: Rope | None = None
    # The frequencies are cut into so many equal runs, of n each. Run r rotates element
    # 2 * n * r + i of a head with element 2 * n * r + n + i.
    rope_sections: int = 1
    qk_norms: tuple[Norm, Norm] | None = None  # RMS norms of each head, with one epsilon
    value_norm_epsilon: float | None = None  # of an RMS norm without weights on each head of V
    softcap: float | None = None  # a scaled score s becomes softcap * tanh(s / softcap)
    relative_bias: RelativeBias | None = None

    @cached_property
    def width(self) -> int:
        return self.num_heads * self.head_size


@dataclass(frozen=True, eq=False, repr=False)
class MergeRows(Op):
    """Makes one row of each `count` consecutive ones: side by side, or their mean.

    With an image's patches in the order of their groups, this is a pixel shuffle, a patch merger
    or an average pool. Every sequence's length must be a multiple of `count`.
    """

    name = "merge rows"
    x: Op  # not rounded for products: for normed rows, it is a `PostNorm`
    count: int
    kind: Literal["concat", "mean"] = "concat"

    @cached_property
    def width(self) -> int:
        return self.x.width * (self.count if self.kind == "concat" else 1)


@dataclass(frozen=True, eq=False, repr=False)
class Pool(Op):
    """Makes one row of each sequence, with the results of `kinds` side by side."""

    name = "pool"
    x: Op  # as in `MergeRows`
    kinds: tuple[PoolKind, ...]

    @cached_property
    def width(self) -> int:
        return self.x.width * len(self.kinds)


@dataclass(frozen=True, eq=False, repr=False)
class Activate(Op):
    """For a result that is an output or is normed. A `Linear`'s own activation may be rounded."""

    name = "activation"
    x: Op
    function: Activation | Literal["tanh", "sigmoid"]


@dataclass(frozen=True, eq=False, repr=False)
class Normalize(Op):
    """Divides each row by its length, or by 1e-12 if that is more."""

    name = "normalize"
    x: Op


@dataclass(frozen=True, eq=False)
class Encoder:
    """All that the engine and the backends know of an encoder's architecture."""

    # By name. None is rounded for products. Of two that read one op, the one that leaves it intact
    # comes first: a deepstack output before the last layer's.
    outputs: Mapping[str, Op]
    weight_files: Sequence[Path] = ()  # empty if the weights are random, or were not located
    dtype: Dtype = "bfloat16"

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        """One pass that makes every output, in order."""
        return trace(*self.outputs.values())

    @cached_property
    def rows_per_result(self) -> Mapping[Op, int]:
        """How many of the batch's rows make one row of each op, or `PER_SEQUENCE`."""
        counts: dict[Op, int] = {}
        for op in self.ops:
            counts[op] = counts[op.inputs[0]] if op.inputs else 1
            if isinstance(op, MergeRows):
                counts[op] *= op.count
            elif isinstance(op, Pool):
                counts[op] = PER_SEQUENCE
        return counts


class EncoderShape(NamedTuple):
    """The largest batch that a runner must take. One sequence may have all the rows."""

    max_rows: int
    max_sequences: int


@dataclass(frozen=True)
class EncoderBatch:
    lengths: Int32Array  # the rows of each sequence, at least 1
    # Contiguous, and with an entry for each row. They must not change until the pass ends.
    inputs: Mapping[str, Int32Array | Float32Array] = field(default_factory=dict)
    # For each sequence, the leading rows (a prompt) that a `Pool` leaves out. Its last row stays.
    pool_starts: Int32Array | None = None
    outputs: tuple[str, ...] | None = None  # those to make, if not all


class EncoderRunner(Protocol):
    """Runs one pass at a time. A sequence's result is the same, bit for bit, in any batch, and
    however the pass is sliced."""

    @property
    def weight_bytes(self) -> int: ...

    @property
    def loading_bytes(self) -> int:
        """What `load_weights` takes besides, while it runs."""

    def scratch_bytes(self, num_rows: int) -> int:
        """The most that is held after passes of up to so many rows, until `release_scratch`. A
        batch's inputs and the arrays that `advance` returns are the caller's to count."""

    def load_weights(self) -> None: ...

    def unload_weights(self) -> None:
        """Gives back the weights' memory and the scratch."""

    def release_scratch(self) -> None:
        """Drops any unfinished pass. The next one takes the memory again."""

    def start(self, batch: EncoderBatch) -> None:
        """Drops any unfinished pass, and computes nothing yet. Raises ValueError for a batch that
        is too large, lacks an input, or names a row outside a table."""

    def advance(self, seconds: float | None = None) -> Mapping[str, Float32Array] | None:
        """Goes on to the end, or for about that long, but always makes progress. Other runners
        may run between calls. StepInterrupted drops the pass.

        Returns None, or at the end a new array of [rows, width] for each output.
        """

    def start_profile(self) -> None: ...

    def stop_profile(self) -> Iterable[Span]:
        """Returns a span for each op that ran since `start_profile`, named by its kind."""
