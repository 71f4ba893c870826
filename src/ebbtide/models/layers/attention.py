"""Causal attention with grouped queries, as a layer's mixer."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ebbtide.models.layers.kv_scales import read_kv_scales
from ebbtide.models.layers.norms import NormSpec
from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops.attention import Attention, KvInRow, QueryScale
from ebbtide.ops.trace import MatMul, Op
from ebbtide.ops.weights import Linear, Parameter, Rope, ShardAxis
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
    element_gates: Name | None = None  # a matrix that gives a gate for each element
    values_from_keys: bool = False  # `qkv` names only Q and K
    value_norm_epsilon: float | None = None  # of an RMS norm without weights
    # Reads the KV of the layer whose place it is given, and takes no tensor for keys or values.
    shares_kv: bool = False
    sinks: Name | None = None  # a whole name
    query_scale: QueryScale | None = None
    bidirectional_images: bool = False

    def __call__(self, tensors: Tensors, x: Op, place: LayerPlace) -> MatMul:
        qkv = self._take_projection(tensors, x.width)
        qk_norms = None
        if self.qk_norms is not None:
            own = self.qk_norms[:1] if self.shares_kv else self.qk_norms
            qk_norms = tuple(norm.take(tensors, self.cache.head_size) for norm in own)
        sinks = None
        if self.sinks is not None:
            scores = tensors.take(self.sinks, self.num_heads)
            sinks = Parameter((scores,), ShardAxis("outputs", (self.num_heads,)))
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
            outputs_only=place.is_last or x.outputs_only,
            gate=self._gate,
            kv_in_row=self._kv_in_row,
            value_norm_epsilon=self.value_norm_epsilon,
            sinks=sinks,
            query_scale=self.query_scale,
            bidirectional_images=self.bidirectional_images,
        )
        if self.cache.dtype == "fp8" and not self.shares_kv:
            attended = replace(attended, kv_scales=read_kv_scales(tensors, self.output))
        by_head = ShardAxis("inputs", (self.num_heads,))
        output = tensors.linear(
            [self.output], [x.width], attended.width, "attention_output", by_head, self.output_bias
        )
        return MatMul(attended, output)

    @property
    def _gate(self) -> Literal["element", "head"] | None:
        if self.gates_in_queries or self.element_gates:
            return "element"
        return "head" if self.head_gates else None

    @property
    def _kv_in_row(self) -> KvInRow:
        if self.shares_kv:
            return "none"
        return "keys" if self.values_from_keys else "keys_and_values"

    def _take_projection(self, tensors: Tensors, num_inputs: int) -> Linear:
        """Q, then whichever it has of K, V and gates."""
        size = self.cache.head_size
        num_kv_parts = {"none": 0, "keys": 1, "keys_and_values": 2}[self._kv_in_row]
        heads = (self.num_heads, *[self.cache.num_kv_heads] * num_kv_parts)
        widths = [count * size for count in heads]
        widths[0] *= 2 if self.gates_in_queries else 1
        names = self.qkv[: len(heads)]
        qkv = tensors.linear(
            names, widths, num_inputs, "qkv", ShardAxis("outputs", heads), self.qkv_bias
        )

        def gates_last(both: TensorSource, *others: TensorSource) -> tuple[TensorSource, ...]:
            query, gate = (row_runs(both, range(at, widths[0], 2 * size), size) for at in (0, size))
            return query, *others, gate

        if self.gates_in_queries:
            parts, biases = gates_last(*qkv.parts), qkv.biases and gates_last(*qkv.biases)
        elif self._gate is not None:
            name = self.element_gates or max(self.head_gates, key=tensors.has)
            num_gates = widths[0] if self.element_gates else self.num_heads
            parts = (*qkv.parts, tensors.weight(name, num_gates, num_inputs))
            biases = qkv.biases and (*qkv.biases, constant(0, num_gates))
        else:
            return qkv
        by_head = ShardAxis("outputs", (*heads, self.num_heads))
        return replace(qkv, parts=parts, biases=biases, shard_axis=by_head)
