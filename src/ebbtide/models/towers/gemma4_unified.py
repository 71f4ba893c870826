"""Gemma 4 12B has no transformer for images: each large patch goes through two matrices."""

from functools import partial

import numpy as np

from ebbtide.models.layers.norms import NormSpec
from ebbtide.models.tensors import Name
from ebbtide.models.towers import gemma4
from ebbtide.models.towers.blocks import layer_norm, project
from ebbtide.models.towers.patches import COLUMN, ROW, PatchLayout, Taps, add_positions
from ebbtide.models.towers.spec import Tower, TowerFamily, TowerSource, VisionFields
from ebbtide.ops.trace import Op, PostNorm
from ebbtide.types.arrays import Int32Array

_DEFAULTS = {"mm_embed_dim": 3840, "mm_posemb_size": 1120}
_EPSILON = 1e-5  # PyTorch's default
_DENSE = Name("patch_dense", "patch_embd")
_POSITIONS = Name("pos_embedding", "position_embd.weight")
_PREFIXES = ("model.vision_embedder.", "vision_embedder.", "model.embed_vision.", "embed_vision.")
_PROJECTION_PREFIXES = tuple(
    f"{model}embed_vision.{inner}"
    for inner in ("", "multimodal_embedder.")
    for model in ("model.", "")
)


def take(source: TowerSource) -> Tower:
    vision = VisionFields(source.config, _DEFAULTS)
    tensors = source.under(_PREFIXES, _DENSE, "v.")
    patch_size, pool_size = gemma4.read_sizes(vision)
    layout = PatchLayout(patch_size * pool_size, 1, channels_first=tensors.is_gguf)
    width, table_size = vision.width("mm_embed_dim"), vision.width("mm_posemb_size")

    def normed(x: Op, name: str, number: int) -> Op:
        norm = layer_norm(Name(name, f"patch_norm.{number}"), _EPSILON)
        return PostNorm(x, norm.take(tensors, x.width))

    x = normed(layout.input(), "patch_ln1", 1)
    x = normed(project(tensors, _DENSE, x, width), "patch_ln2", 2)
    if tensors.is_gguf:
        table = tensors.take(_POSITIONS, 2, table_size, width)
        taps: Taps = partial(gemma4.table_taps, size=table_size)
    else:
        table, taps = tensors.take(_POSITIONS, table_size, 2, width), _alternating_taps
    x = normed(add_positions(x, table), "pos_norm", 3)
    x = NormSpec.without_weights(vision.epsilon("rms_norm_eps"))(tensors, x)
    embedder = source.under(_PROJECTION_PREFIXES, gemma4.PROJECTION, "mm.")
    return Tower(
        [project(embedder, gemma4.PROJECTION, x, source.text_width, has_bias=False)],
        layout,
        taps,
        gemma4.usual_processor(vision),
        max_side=table_size * layout.patch_size,
        pad_token=gemma4.pad_token(source.config),
    )


def _alternating_taps(grid: Int32Array) -> tuple[Int32Array, None]:
    """For a table with a row for each column, each followed by the one for that row."""
    return np.stack([2 * grid[:, COLUMN], 2 * grid[:, ROW] + 1], axis=1), None


FAMILY = TowerFamily(
    "gemma4", take, r"(model\.)?(vision_embedder|embed_vision)\..*", gemma4.PIXEL_DEFAULTS
)
