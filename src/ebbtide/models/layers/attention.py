"""Causal attention with grouped queries, as a layer's mixer."""

from dataclasses import dataclass
from typing import NamedTuple

from ebbtide.models.layers.norms import NormSpec
from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops.trace import Attention, MatMul, Op
from ebbtide.ops.weights import Rope, ShardAxis
from ebbtide.types.cache import KvSpec


class LayerPlace(NamedTuple):
    """What the decoder tells a mixer of its layer."""

    group: int  # index into the model's `cache_specs`
    layer: int  # index within that group
    is_last: bool  # past its cache write, no row is of use unless its logits are


@dataclass(frozen=True)
class AttentionSpec:
    qkv: tuple[Name, ...]  # three tensors, or one that stacks them
    output: Name
    num_heads: int
    cache: KvSpec  # of this one layer
    scale: float  # multiplies the scores
    rope: Rope | None
    qkv_bias: bool = False
    output_bias: bool = False
    softcap: float | None = None
    qk_norms: tuple[NormSpec, NormSpec] | None = None

    def __call__(self, tensors: Tensors, x: Op, place: LayerPlace) -> MatMul:
        head_size = self.cache.head_size
        heads = (self.num_heads, self.cache.num_kv_heads, self.cache.num_kv_heads)
        widths = [count * head_size for count in heads]
        qkv = tensors.linear(
            self.qkv, widths, x.width, "qkv", ShardAxis("outputs", heads), self.qkv_bias
        )
        qk_norms = None
        if self.qk_norms is not None:
            query_norm, key_norm = self.qk_norms
            qk_norms = query_norm.take(tensors, head_size), key_norm.take(tensors, head_size)
        attended = Attention(
            MatMul(x, qkv),
            num_heads=self.num_heads,
            scale=self.scale,
            cache=self.cache,
            group=place.group,
            layer=place.layer,
            rope=self.rope,
            softcap=self.softcap,
            qk_norms=qk_norms,
            outputs_only=place.is_last,
        )
        by_head = ShardAxis("inputs", (self.num_heads,))
        output = tensors.linear(
            [self.output], [x.width], attended.width, "attention_output", by_head, self.output_bias
        )
        return MatMul(attended, output)
