"""Multi-head latent attention (MLA), as a layer's mixer."""

from dataclasses import dataclass

from ebbtide.models.layers.attention import LayerPlace
from ebbtide.models.layers.norms import NormSpec
from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops.attention import LatentAttention
from ebbtide.ops.trace import MatMul, Op, OutputRows
from ebbtide.ops.weights import Linear, Rope, ShardAxis
from ebbtide.types.cache import LatentAttentionSpec
from ebbtide.types.quantized import TensorSource
from ebbtide.weights.views import each_transposed, row_runs

_QUERY = Name("self_attn.q_proj", "attn_q")
_QUERY_DOWN = Name("self_attn.q_a_proj", "attn_q_a")
_QUERY_NORM = Name("self_attn.q_a_layernorm", "attn_q_a_norm")
_QUERY_UP = Name("self_attn.q_b_proj", "attn_q_b")
_LATENT = Name("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa")
_LATENT_NORM = Name("self_attn.kv_a_layernorm", "attn_kv_a_norm")
_KV_UP = Name("self_attn.kv_b_proj", "attn_kv_b")
# Newer GGUF files have its two parts instead, with each head's keys transposed.
_KEY_UP, _VALUE_UP = Name("attn_k_b"), Name("attn_v_b")
_OUTPUT = Name("self_attn.o_proj", "attn_output")
# transformers does not give these two norms the config's epsilon.
_EPSILON = 1e-6


@dataclass(frozen=True)
class LatentMixerSpec:
    num_heads: int
    cache: LatentAttentionSpec  # of this one layer
    query_rank: int | None  # None: one matrix makes the queries
    key_size: int  # of the part without RoPE
    value_size: int
    scale: float  # multiplies the scores
    rope: Rope
    interleaved: bool
    has_bias: bool = False  # on the matrices that go into a latent, and on the output
    output: Name = _OUTPUT

    def __call__(self, tensors: Tensors, x: Op, place: LayerPlace) -> MatMul:
        latent_size = self.cache.head_size
        widths = [latent_size + self.cache.rope_size]
        down = tensors.linear([_LATENT], widths, x.width, "qkv", None, self.has_bias)
        key_up, value_up = (
            Linear((each,), role="qkv", shard_axis=ShardAxis("outputs", (self.num_heads,)))
            for each in self._take_up_projections(tensors)
        )
        attended = LatentAttention(
            self._queries(tensors, OutputRows(x) if place.is_last else x),
            MatMul(x, down),
            norm=NormSpec(_LATENT_NORM, _EPSILON).take(tensors, latent_size),
            key_up=key_up,
            value_up=value_up,
            num_heads=self.num_heads,
            scale=self.scale,
            cache=self.cache,
            rope=self.rope,
            interleaved=self.interleaved,
            group=place.group,
            layer=place.layer,
        )
        by_head = ShardAxis("inputs", (self.num_heads,))
        output = tensors.linear(
            [self.output], [x.width], attended.width, "attention_output", by_head, self.has_bias
        )
        return MatMul(attended, output)

    def _queries(self, tensors: Tensors, x: Op) -> MatMul:
        if self.query_rank is not None:
            ranks = [self.query_rank]
            down = tensors.linear([_QUERY_DOWN], ranks, x.width, "qkv", None, self.has_bias)
            x = NormSpec(_QUERY_NORM, _EPSILON)(tensors, MatMul(x, down))
        name = _QUERY if self.query_rank is None else _QUERY_UP
        width = self.num_heads * (self.key_size + self.cache.rope_size)
        by_head = ShardAxis("outputs", (self.num_heads,))
        return MatMul(x, tensors.linear([name], [width], x.width, "qkv", by_head))

    def _take_up_projections(self, tensors: Tensors) -> tuple[TensorSource, TensorSource]:
        num_heads, latent_size = self.num_heads, self.cache.head_size
        if tensors.has(_KEY_UP) and not tensors.has(_KV_UP):
            return (
                tensors.weight(_KEY_UP, num_heads, latent_size, self.key_size),
                tensors.weight(_VALUE_UP, num_heads, self.value_size, latent_size),
            )
        step = self.key_size + self.value_size
        both = tensors.weight(_KV_UP, num_heads * step, latent_size)
        keys = row_runs(both, range(0, num_heads * step, step), self.key_size)
        values = row_runs(both, range(self.key_size, num_heads * step, step), self.value_size)
        return each_transposed(keys, num_heads), values
