"""Causal attention with grouped queries, as a layer's mixer."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ebbtide.models.layers.norms import NormSpec
from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops.attention import Attention
from ebbtide.ops.trace import MatMul, Op
from ebbtide.ops.weights import Linear, Rope, ShardAxis
from ebbtide.types.cache import KvSpec
from ebbtide.types.quantized import TensorSource
from ebbtide.weights.views import constant, row_runs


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
    gates_in_queries: bool = False  # each head's queries are followed by a gate for each element
    head_gates: tuple[Name, ...] = ()  # the spellings of a matrix that gives a gate for each head

    def __call__(self, tensors: Tensors, x: Op, place: LayerPlace) -> MatMul:
        head_size = self.cache.head_size
        qkv = self._take_projection(tensors, x.width)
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
            gate="element" if self.gates_in_queries else "head" if self.head_gates else None,
        )
        by_head = ShardAxis("inputs", (self.num_heads,))
        output = tensors.linear(
            [self.output], [x.width], attended.width, "attention_output", by_head, self.output_bias
        )
        return MatMul(attended, output)

    def _take_projection(self, tensors: Tensors, num_inputs: int) -> Linear:
        """Q, K, V and any gates."""
        size = self.cache.head_size
        heads = (self.num_heads, self.cache.num_kv_heads, self.cache.num_kv_heads)
        widths = [count * size for count in heads]
        widths[0] *= 2 if self.gates_in_queries else 1
        qkv = tensors.linear(
            self.qkv, widths, num_inputs, "qkv", ShardAxis("outputs", heads), self.qkv_bias
        )

        def gates_last(both: TensorSource, *others: TensorSource) -> tuple[TensorSource, ...]:
            query, gate = (row_runs(both, range(at, widths[0], 2 * size), size) for at in (0, size))
            return query, *others, gate

        if self.gates_in_queries:
            parts, biases = gates_last(*qkv.parts), qkv.biases and gates_last(*qkv.biases)
        elif self.head_gates:
            gate = tensors.weight(max(self.head_gates, key=tensors.has), self.num_heads, num_inputs)
            parts = (*qkv.parts, gate)
            biases = qkv.biases and (*qkv.biases, constant(0, self.num_heads))
        else:
            return qkv
        by_head = ShardAxis("outputs", (*heads, self.num_heads))
        return replace(qkv, parts=parts, biases=biases, shard_axis=by_head)
