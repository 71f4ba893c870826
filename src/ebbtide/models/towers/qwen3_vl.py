"""The tower of Qwen3-VL and Qwen3.5, for an image of any shape.

Its square table of positions is stretched over the image, and its heads have RoPE by row and
column. Qwen3-VL also gives the decoder what some of its middle layers make (deepstack).
"""

import math
from functools import partial

import numpy as np

from ebbtide.models.config import MAX_LAYERS, MAX_WIDTH, read_activation
from ebbtide.models.layers.rope import axial_rope
from ebbtide.models.tensors import Name, Tensors
from ebbtide.models.towers.blocks import (
    GGUF_LAYERS,
    LayerNames,
    VitLayer,
    layer_norm,
    project,
    read_heads,
)
from ebbtide.models.towers.patches import COLUMN, ROW, PatchLayout, add_positions
from ebbtide.models.towers.spec import (
    MAX_MERGE_SIZE,
    MAX_PATCH_SIZE,
    Tower,
    TowerFamily,
    TowerSource,
    VisionFields,
)
from ebbtide.ops.encoder import MergeRows
from ebbtide.ops.trace import MatMul, Op, PostNorm
from ebbtide.ops.weights import Linear
from ebbtide.types.arrays import Float32Array, Int32Array
from ebbtide.types.quantized import TensorSource
from ebbtide.weights.json_files import Fields, is_whole_number
from ebbtide.weights.views import column_runs

_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
}
_USUAL_PROCESSOR = {
    "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_CLIP_PIXELS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_EPSILON = 1e-6
_MAX_FRAMES = 16
_PATCHES = Name("patch_embed.proj", "patch_embd")
_NAMES = LayerNames(
    qkv=(Name("attn.qkv", "attn_qkv"),),
    output=Name("attn.proj", "attn_out"),
    up=Name("mlp.linear_fc1", "ffn_up"),
    down=Name("mlp.linear_fc2", "ffn_down"),
    attention_norm=Name("norm1", "ln1"),
    mlp_norm=Name("norm2", "ln2"),
)
_OLLAMA_QKV = tuple(Name(f"attn_{part}") for part in "qkv")


def take(source: TowerSource) -> Tower:
    is_qwen3_vl = str(source.config.get("model_type")).startswith("qwen3_vl")
    vision = VisionFields(source.config, _DEFAULTS)
    tensors = source.under(("model.visual.", "visual."), _PATCHES, "v.")
    layout = PatchLayout(
        vision.integer("patch_size", 1, MAX_PATCH_SIZE),
        vision.integer("spatial_merge_size", 1, MAX_MERGE_SIZE),
    )
    x = _embed_patches(tensors, vision, layout)
    num_positions = vision.width("num_position_embeddings")
    table = tensors.weight(Name("pos_embed", "position_embd"), num_positions, x.width)
    x = add_positions(x, table, has_factors=True)

    depth, layer = vision.integer("depth", 1, MAX_LAYERS), _layer(tensors, vision)
    tapped = _numbers(vision, "deepstack_visual_indexes", (8, 16, 24)) if is_qwen3_vl else []
    deepstack = []
    for index in range(depth):
        x = layer(tensors.layer(Name("blocks", GGUF_LAYERS), index), x)
        if index in tapped:
            name = Name(f"deepstack_merger_list.{tapped.index(index)}", f"deepstack.{index}")
            own = Tensors(source.checkpoint, tensors.full_name(name, "."))
            deepstack.append(_deepstack(own, x, layout, source.text_width))

    norm = layer_norm(Name("merger.norm", "post_ln"), _EPSILON).take(tensors, x.width)
    merged = MergeRows(PostNorm(x, norm), layout.rows_per_token)
    merger = Tensors(source.checkpoint, "mm." if tensors.is_gguf else f"{tensors.prefix}merger.")
    embedding = _merger_mlp(merger, ("0", "2"), merged, source.text_width)
    return Tower(
        [embedding, *deepstack],
        layout,
        partial(_bilinear_taps, side=math.isqrt(num_positions)),
        _USUAL_PROCESSOR | {"patch_size": layout.patch_size, "merge_size": layout.merge_size},
        mrope_section=_mrope_section(source.config, (24, 20, 20) if is_qwen3_vl else (11, 11, 10)),
    )


def _embed_patches(tensors: Tensors, vision: VisionFields, layout: PatchLayout) -> Op:
    """The kernel spans several frames of a video, and an image stands for each of them."""
    width, patches = vision.width("hidden_size"), layout.input()
    first, *others = _kernels(tensors, vision, layout.patch_size)
    x = MatMul(patches, Linear((first,), (tensors.bias(_PATCHES, width),), role="tower"))
    for kernel in others:
        x = MatMul(patches, Linear((kernel,), role="tower"), residual=x)
    return x


def _kernels(tensors: Tensors, vision: VisionFields, size: int) -> list[TensorSource]:
    """One for each frame."""
    width = vision.width("hidden_size")
    if tensors.checkpoint.has(tensors.full_name(_PATCHES, ".weight.1")):  # llama.cpp's
        endings = (".weight", ".weight.1")
        return [tensors.flattened(_PATCHES, width, 3, size, size, suffix=end) for end in endings]
    num_frames, area = vision.integer("temporal_patch_size", 1, _MAX_FRAMES), size * size
    whole = tensors.flattened(_PATCHES, width, 3, num_frames, size, size)
    starts = (range(frame * area, whole.shape[1], num_frames * area) for frame in range(num_frames))
    return [column_runs(whole, each, area) for each in starts]


def _layer(tensors: Tensors, vision: VisionFields) -> VitLayer:
    num_heads = read_heads(vision, "num_heads")
    head_size = vision.width("hidden_size") // num_heads
    if head_size % 4:
        raise vision.error(f"its heads have {head_size} elements; RoPE needs a multiple of 4.")
    is_apart = tensors.has(Name(f"{GGUF_LAYERS}.0.attn_q"))
    return VitLayer(
        _NAMES._replace(qkv=_OLLAMA_QKV) if is_apart else _NAMES,
        num_heads,
        vision.width("intermediate_size"),
        read_activation(vision, "hidden_act", "gelu_pytorch_tanh"),
        _EPSILON,
        axial_rope(vision.rope_theta(10_000.0), head_size, (ROW, COLUMN)),
    )


def _deepstack(tensors: Tensors, x: Op, layout: PatchLayout, width: int) -> Op:
    """Unlike the last merger, it norms the rows once they are side by side."""
    merged = layer_norm(Name("norm"), _EPSILON)(tensors, MergeRows(x, layout.rows_per_token))
    return _merger_mlp(tensors, ("fc1", "fc2"), merged, width)


def _merger_mlp(tensors: Tensors, gguf_names: tuple[str, str], x: Op, width: int) -> Op:
    inner = project(tensors, Name("linear_fc1", gguf_names[0]), x, x.width, activation="gelu")
    return project(tensors, Name("linear_fc2", gguf_names[1]), inner, width)


def _bilinear_taps(grid: Int32Array, side: int) -> tuple[Int32Array, Float32Array]:
    """The table's corners lie on the image's corner patches."""
    last = np.maximum(grid.max(axis=0), 1).astype(np.float32)
    place = grid.astype(np.float32) * np.float32(side - 1) / last
    before = np.floor(place)
    # [patches, axis, tap]
    taps = np.minimum(before.astype(np.int32)[..., None] + np.arange(2, dtype=np.int32), side - 1)
    factors = np.stack([1 - (place - before), place - before], axis=-1)
    rows = taps[:, ROW, :, None] * side + taps[:, COLUMN, None, :]
    products = factors[:, ROW, :, None] * factors[:, COLUMN, None, :]
    return rows.reshape(-1, 4), products.reshape(-1, 4)


def _mrope_section(config: Fields, default: tuple[int, ...]) -> list[int]:
    rope = config.part("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    section = _numbers(rope, "mrope_section", default)
    if len(section) < 3 or any(section[3:]):  # GGUF has a fourth, of 0
        raise rope.wrong("mrope_section", "three numbers of frequencies")
    return section[:3]


def _numbers(fields: Fields, key: str, default: tuple[int, ...]) -> list[int]:
    stated = fields.get(key, default)
    if not isinstance(stated, list | tuple) or not all(
        is_whole_number(each) and 0 <= each <= MAX_WIDTH for each in stated
    ):
        raise fields.wrong(key, "a list of whole numbers")
    return [int(each) for each in stated]


FAMILY = TowerFamily("qwen3_vl", take, r"(model\.)?visual\..*", _CLIP_PIXELS)
