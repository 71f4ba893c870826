"""The ops that read and write the KV cache."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

from ebbtide.ops.trace import Op
from ebbtide.ops.weights import Norm, Rope
from ebbtide.types.cache import KvSpec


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
    qk_norms: tuple[Norm, Norm] | None = None  # with one epsilon; each head is normed alone
    outputs_only: bool = False  # every row's K and V are still written
    # Gates follow V in `qkv`, one for each element of the result or for each head of it, and their
    # sigmoids multiply it.
    gate: Literal["element", "head"] | None = None

    @cached_property
    def width(self) -> int:
        return self.num_heads * self.cache.head_size

    def sharded(self, num_ranks: int) -> Self:
        cache = self.cache.sharded(num_ranks)
        return replace(self, num_heads=self.num_heads // num_ranks, cache=cache)
