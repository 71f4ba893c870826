"""SigLIP's vision transformer, for a square of one size. SmolVLM and Gemma 3 are built on it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ebbtide.models.config import MAX_LAYERS, read_activation
from ebbtide.models.tensors import Name
from ebbtide.models.towers.blocks import GGUF_LAYERS, LayerNames, VitLayer, layer_norm, read_heads
from ebbtide.models.towers.patches import COLUMN, ROW, PatchLayout, add_positions
from ebbtide.models.towers.spec import MAX_PATCH_SIZE, MAX_TILE_SIZE, TowerSource, VisionFields
from ebbtide.ops.trace import MatMul, Op, PostNorm
from ebbtide.ops.weights import Linear
from ebbtide.types.arrays import Int32Array

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}
PIXEL_DEFAULTS = {"image_mean": 0.5, "image_std": 0.5}
_PATCHES = Name("embeddings.patch_embedding", "patch_embd")
_NAMES = LayerNames(
    qkv=tuple(Name(f"self_attn.{part}_proj", f"attn_{part}") for part in "qkv"),
    output=Name("self_attn.out_proj", "attn_out"),
    up=Name("mlp.fc1", "ffn_up"),
    down=Name("mlp.fc2", "ffn_down"),
    attention_norm=Name("layer_norm1", "ln1"),
    mlp_norm=Name("layer_norm2", "ln2"),
)


@dataclass(frozen=True)
class Siglip:
    vision: VisionFields

    @property
    def tile_size(self) -> int:
        return self.vision.integer("image_size", self.patch_size, MAX_TILE_SIZE)

    @property
    def patch_size(self) -> int:
        return self.vision.integer("patch_size", 1, MAX_PATCH_SIZE)

    @property
    def side(self) -> int:
        """In patches."""
        return self.tile_size // self.patch_size

    def taps(self, grid: Int32Array) -> tuple[Int32Array, None]:
        return grid[:, ROW] * self.side + grid[:, COLUMN], None

    def take(self, source: TowerSource, prefixes: Sequence[str], layout: PatchLayout) -> Op:
        """A normed row for each patch."""
        vision, tensors = self.vision, source.under(prefixes, _PATCHES, "v.")
        width, epsilon = vision.width("hidden_size"), vision.epsilon("layer_norm_eps")
        kernel = tensors.flattened(_PATCHES, width, 3, self.patch_size, self.patch_size)
        embedding = Linear((kernel,), (tensors.bias(_PATCHES, width),), role="tower")
        positions = Name("embeddings.position_embedding", "position_embd")
        table = tensors.weight(positions, self.side**2, width)
        x = add_positions(MatMul(layout.input(), embedding), table)
        layer = VitLayer(
            _NAMES,
            read_heads(vision, "num_attention_heads"),
            vision.width("intermediate_size"),
            read_activation(vision, "hidden_act", "gelu_pytorch_tanh"),
            epsilon,
        )
        for index in range(vision.integer("num_hidden_layers", 1, MAX_LAYERS)):
            x = layer(tensors.layer(Name("encoder.layers", GGUF_LAYERS), index), x)
        final_norm = layer_norm(Name("post_layernorm", "post_ln"), epsilon)
        return PostNorm(x, final_norm.take(tensors, width))
