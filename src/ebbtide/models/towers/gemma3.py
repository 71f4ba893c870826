"""Gemma 3's tower: SigLIP, an average pool, a norm and one matrix."""

import math

from ebbtide.models.families.gemma2 import NORM_OFFSET
from ebbtide.models.layers.norms import NormSpec
from ebbtide.models.tensors import Name
from ebbtide.models.towers import siglip
from ebbtide.models.towers.patches import PatchLayout
from ebbtide.models.towers.spec import Tower, TowerFamily, TowerSource, VisionFields
from ebbtide.ops.encoder import MergeRows
from ebbtide.ops.trace import MatMul
from ebbtide.ops.weights import Linear
from ebbtide.weights.views import transposed

_PREFIXES = tuple(
    f"{model}vision_tower.{inner}" for inner in ("vision_model.", "") for model in ("", "model.")
)
_NORM = Name("mm_soft_emb_norm", "soft_emb_norm")
_PROJECTION = Name("mm_input_projection_weight", "input_projection.weight")


def take(source: TowerSource) -> Tower:
    vision = VisionFields(source.config, siglip.DEFAULTS)
    encoder = siglip.Siglip(vision)
    num_tokens = source.config.integer("mm_tokens_per_image", 1, encoder.side**2, default=256)
    tokens_on_a_side = math.isqrt(num_tokens)
    if tokens_on_a_side**2 != num_tokens or encoder.side % tokens_on_a_side:
        expected = f"the square of a divisor of a side's {encoder.side} patches"
        raise source.config.wrong("mm_tokens_per_image", expected)
    layout = PatchLayout(encoder.patch_size, encoder.side // tokens_on_a_side)
    pooled = MergeRows(encoder.take(source, _PREFIXES, layout), layout.rows_per_token, "mean")
    source.checkpoint.pass_over(r".*vision_tower\.(vision_model\.)?head\..*")  # SigLIP's own pool

    prefixes = ("multi_modal_projector.", "model.multi_modal_projector.")
    tensors = source.under(prefixes, _NORM, "mm.")
    norm = NormSpec(_NORM, vision.epsilon("layer_norm_eps"), offset=NORM_OFFSET)
    matrix = transposed(tensors.take(_PROJECTION, pooled.width, source.text_width))
    embedding = MatMul(norm(tensors, pooled), Linear((matrix,), role="tower"))
    processor = {
        "size": {"height": encoder.tile_size, "width": encoder.tile_size},
        "image_seq_length": num_tokens,
    }
    return Tower([embedding], layout, encoder.taps, processor, tile_size=encoder.tile_size)


FAMILY = TowerFamily(
    "gemma3", take, r"(model\.)?(vision_tower|multi_modal_projector)\..*", siglip.PIXEL_DEFAULTS
)
