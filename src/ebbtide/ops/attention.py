"""The ops that read and write the KV cache."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self, TypeAlias

from ebbtide.ops.trace import Op
from ebbtide.ops.weights import Linear, Norm, Parameter, Rope
from ebbtide.types.cache import KvSpec, LatentAttentionSpec

KvInRow: TypeAlias = Literal["keys_and_values", "keys", "none"]


class QueryScale(NamedTuple):
    """A query at position p is multiplied by 1 + beta * ln(1 + floor(p / period))."""

    beta: float
    period: int


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Op):
    """Norms Q and K and applies RoPE, writes K and V to the cache, and attends. Uses `qkv` up."""

    name = "attention"
    only_feeds_products = True
    qkv: Op
    num_heads: int
    scale: float  # multiplies the scores
    cache: KvSpec  # gives the KV heads, the head size and the window
    group: int = 0  # index into the model's `cache_specs`
    layer: int = 0  # index within that group
    rope: Rope | None = None
    softcap: float | None = None  # a scaled score s becomes softcap * tanh(s / softcap)
    # Of Q, and of K if `qkv` has it. They have one epsilon, and each head is normed alone.
    qk_norms: tuple[Norm, ...] | None = None
    outputs_only: bool = False  # every row's K and V are still written
    # Gates follow V in `qkv`, one for each element of the result or for each head of it, and their
    # sigmoids multiply it.
    gate: Literal["element", "head"] | None = None
    # What follows Q in `qkv`. Keys alone are also the values, as they are before their norm and
    # RoPE. With none, an earlier op has written this `layer`, and `qkv` may have only output rows.
    kv_in_row: KvInRow = "keys_and_values"
    value_norm_epsilon: float | None = None  # of an RMS norm without weights on each head of V
    sinks: Parameter | None = None  # [heads] one more score in each softmax, which has no value
    query_scale: QueryScale | None = None
    # A row of one of the step's `images` also sees the later rows of it. A window bounds only how
    # far back a row sees.
    bidirectional_images: bool = False
    # An FP8 cache holds K and V divided by these. They are those of the op that writes the layer.
    kv_scales: tuple[float, float] = (1.0, 1.0)

    @cached_property
    def width(self) -> int:
        return self.num_heads * self.cache.head_size

    @property
    def products_per_position(self) -> int:
        """The multiply-adds of one row with one cached position, for the roofline."""
        return 2 * self.width

    def sharded(self, num_ranks: int) -> Self:
        cache = self.cache.sharded(num_ranks)
        return replace(self, num_heads=self.num_heads // num_ranks, cache=cache)


@dataclass(frozen=True, eq=False, repr=False)
class LatentAttention(Op):
    """Multi-head latent attention (MLA). The cache holds a token's normed latent `c` and one key
    with RoPE, `r`. Head h has the key [key_up[h].T @ c, r] and the value value_up[h] @ c.

    Those are never made. Queries go through `key_up` and results through `value_up` instead (the
    absorbed form), in prefill as in decode.
    """

    name = "latent attention"
    only_feeds_products = True
    queries: Op  # for each head, its elements without RoPE and then those with; any rows
    latents: Op  # for every row, `c` before its norm and `r` before RoPE
    norm: Norm
    key_up: Linear  # [heads * latent size, a key's elements without RoPE]
    value_up: Linear  # [heads * value size, latent size]
    num_heads: int
    scale: float  # multiplies the scores
    cache: LatentAttentionSpec
    rope: Rope
    interleaved: bool  # whether RoPE pairs neighbours
    group: int = 0  # these two are as in `Attention`
    layer: int = 0

    @cached_property
    def width(self) -> int:
        return self.value_up.num_outputs

    @property
    def products(self) -> Iterable[Linear]:
        return self.key_up, self.value_up

    @property
    def products_per_position(self) -> int:
        return self.num_heads * (2 * self.cache.head_size + self.cache.rope_size)

    def sharded(self, num_ranks: int) -> Self:
        return replace(self, num_heads=self.num_heads // num_ranks)


AnyAttention: TypeAlias = Attention | LatentAttention
