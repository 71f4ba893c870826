"""Gemma 4's tower: a transformer like its decoder, with RoPE by column and row, then a pool.

In E2B and E4B, the input and the result of each layer's matrices are clamped.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ebbtide.models.config import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, read_activation
from ebbtide.models.layers.norms import NormSpec
from ebbtide.models.layers.rope import axial_rope
from ebbtide.models.tensors import Name, Tensors
from ebbtide.models.towers.blocks import GGUF_LAYERS, project
from ebbtide.models.towers.patches import COLUMN, ROW, PatchLayout, add_positions
from ebbtide.models.towers.spec import (
    MAX_MERGE_SIZE,
    MAX_PATCH_SIZE,
    Tower,
    TowerFamily,
    TowerSource,
    VisionFields,
)
from ebbtide.ops.elementwise import Clamp, JoinColumns, Multiply, Standardize
from ebbtide.ops.encoder import Activate, EncoderAttention, MergeRows
from ebbtide.ops.trace import MatMul, Op, PostNorm
from ebbtide.ops.weights import Activation, Linear, Parameter, Rope
from ebbtide.types.arrays import Int32Array
from ebbtide.weights.json_files import Fields

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "position_embedding_size": 10_240,
}
PIXEL_DEFAULTS = {"do_normalize": False, "image_mean": 0.0, "image_std": 1.0}
PROJECTION = Name("embedding_projection", "input_projection")
_PATCHES = Name("patch_embedder.input_proj", "patch_embd")
_POSITIONS = Name("patch_embedder.position_embedding_table", "position_embd.weight")
_QKV = tuple(Name(f"self_attn.{part}_proj", f"attn_{part}") for part in "qkv")
_GATE, _UP, _DOWN = (Name(f"mlp.{part}_proj", f"ffn_{part}") for part in ("gate", "up", "down"))


@dataclass(frozen=True)
class _Layer:
    num_heads: int
    num_kv_heads: int
    head_size: int
    mlp_width: int
    activation: Activation
    epsilon: float
    rope: Rope
    is_clamped: bool

    def __call__(self, tensors: Tensors, x: Op) -> Op:
        blocks = (
            (self._attention, Name("input_layernorm", "ln1"), "attention", "attn"),
            (self._mlp, Name("pre_feedforward_layernorm", "ln2"), "feedforward", "ffn"),
        )
        for block, before, kind, gguf_kind in blocks:
            after = Name(f"post_{kind}_layernorm", f"{gguf_kind}_post_norm")
            result = block(tensors, self._norm(before)(tensors, x))
            x = PostNorm(result, self._norm(after).take(tensors, x.width), residual=x)
        return x

    def _norm(self, name: Name) -> NormSpec:
        return NormSpec(name, self.epsilon)

    def _attention(self, tensors: Tensors, x: Op) -> Op:
        heads = (self.num_heads, self.num_kv_heads, self.num_kv_heads)
        widths = [count * self.head_size for count in heads]
        if self.is_clamped:
            parts = (self._project(tensors, *each, x) for each in zip(_QKV, widths, strict=True))
            qkv: Op = JoinColumns(tuple(parts))
        else:
            qkv = MatMul(x, tensors.linear([*map(_matrix, _QKV)], widths, x.width, "tower"))
        query_norm, key_norm = (
            self._norm(Name(f"self_attn.{part}_norm", f"attn_{part}_norm")) for part in "qk"
        )
        attended = EncoderAttention(
            qkv,
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_size=self.head_size,
            scale=1.0,
            rope=self.rope,
            rope_sections=2,
            qk_norms=(
                query_norm.take(tensors, self.head_size),
                key_norm.take(tensors, self.head_size),
            ),
            value_norm_epsilon=self.epsilon,
        )
        return self._project(tensors, Name("self_attn.o_proj", "attn_out"), x.width, attended)

    def _mlp(self, tensors: Tensors, x: Op) -> Op:
        if self.is_clamped:
            gate, up = (self._project(tensors, name, self.mlp_width, x) for name in (_GATE, _UP))
            inner: Op = Multiply(Activate(gate, self.activation), up)
        else:
            names = [_matrix(_GATE), _matrix(_UP)]
            both = tensors.linear(names, [self.mlp_width] * 2, x.width, "tower")
            inner = MatMul(x, replace(both, activation=self.activation, gated=True))
        return self._project(tensors, _DOWN, x.width, inner)

    def _project(self, tensors: Tensors, name: Name, width: int, x: Op) -> Op:
        if not self.is_clamped:
            return project(tensors, _matrix(name), x, width, has_bias=False)

        def bounds(side: str) -> Parameter:
            names = (tensors.full_name(name, f".{side}_{end}") for end in ("min", "max"))
            return Parameter(tuple(map(tensors.checkpoint.take_bound, names)))

        clamped = Clamp(x, bounds("input"))
        product = project(tensors, _matrix(name), clamped, width, has_bias=False)
        return Clamp(product, bounds("output"))


def _matrix(name: Name) -> Name:
    return name._replace(safetensors=f"{name.safetensors}.linear")


def _read_layer(vision: VisionFields) -> _Layer:
    num_heads = vision.integer("num_attention_heads", 1, MAX_HEADS)
    num_kv_heads = vision.integer("num_key_value_heads", 1, num_heads)
    head_size = vision.integer("head_dim", 4, MAX_HEAD_SIZE)
    if num_heads % num_kv_heads:
        raise vision.wrong("num_key_value_heads", f"a divisor of the {num_heads} heads")
    if head_size % 4:
        raise vision.wrong("head_dim", "a multiple of 4, for RoPE")
    return _Layer(
        num_heads,
        num_kv_heads,
        head_size,
        vision.width("intermediate_size"),
        read_activation(vision, "hidden_activation", "gelu_pytorch_tanh"),
        vision.epsilon("rms_norm_eps"),
        axial_rope(vision.rope_theta(100.0), head_size, (COLUMN, ROW)),
        vision.boolean("use_clipped_linears", False),
    )


def read_sizes(vision: VisionFields) -> tuple[int, int]:
    """A patch's side in pixels, and a token's in patches."""
    return (
        vision.integer("patch_size", 1, MAX_PATCH_SIZE, default=16),
        vision.integer("pooling_kernel_size", 1, MAX_MERGE_SIZE, default=3),
    )


def usual_processor(vision: VisionFields) -> dict[str, int]:
    patch_size, pool_size = read_sizes(vision)
    return {"patch_size": patch_size, "pooling_kernel_size": pool_size, "max_soft_tokens": 280}


def pad_token(config: Fields) -> int:
    return config.integer("pad_token_id", 0, 2**31 - 1, default=0)


def table_taps(grid: Int32Array, size: int) -> tuple[Int32Array, None]:
    """For a table of `size` rows for the columns, and then as many for the rows."""
    return np.stack([grid[:, COLUMN], size + grid[:, ROW]], axis=1), None


def take(source: TowerSource) -> Tower:
    vision = VisionFields(source.config, _DEFAULTS)
    tensors = source.under(("model.vision_tower.", "vision_tower."), _PATCHES, "v.")
    width, (size, pool_size) = vision.width("hidden_size"), read_sizes(vision)
    layout = PatchLayout(size, pool_size, channels_first=tensors.is_gguf, is_centred=True)
    stored = (3, size, size) if tensors.is_gguf else (layout.width,)
    kernel = Linear((tensors.flattened(_PATCHES, width, *stored),), role="tower")
    table_size = vision.width("position_embedding_size")
    table = tensors.take(_POSITIONS, 2, table_size, width)
    x = add_positions(MatMul(layout.input(), kernel), table)
    layer = _read_layer(vision)
    for index in range(vision.integer("num_hidden_layers", 1, MAX_LAYERS)):
        x = layer(tensors.layer(Name("encoder.layers", GGUF_LAYERS), index), x)

    # The model multiplies the pooled rows by the root of their width. The norm would cancel that,
    # so the mean and the epsilon are divided instead.
    x = MergeRows(x, layout.rows_per_token, "mean")
    if vision.boolean("standardize", False):
        mean, scale = (tensors.take(Name(name), width) for name in ("std_bias", "std_scale"))
        divided = Parameter((mean,), convert=lambda values: values / np.float32(width**0.5))
        x = Standardize(x, divided, Parameter((scale,)))
    normed = NormSpec.without_weights(layer.epsilon / width)(tensors, x)
    embedder = source.under(("model.embed_vision.", "embed_vision."), PROJECTION, "mm.")
    return Tower(
        [project(embedder, PROJECTION, normed, source.text_width, has_bias=False)],
        layout,
        partial(table_taps, size=table_size),
        usual_processor(vision),
        max_side=table_size // pool_size * pool_size * size,
        pad_token=pad_token(source.config),
    )


FAMILY = TowerFamily("gemma4", take, r"(model\.)?(vision_tower|embed_vision)\..*", PIXEL_DEFAULTS)
