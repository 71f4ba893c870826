"""The tower of SmolVLM and Idefics3: SigLIP, a pixel shuffle and one matrix."""

from ebbtide.models.tensors import Name
from ebbtide.models.towers import siglip
from ebbtide.models.towers.blocks import project
from ebbtide.models.towers.patches import PatchLayout
from ebbtide.models.towers.spec import MAX_MERGE_SIZE, Tower, TowerFamily, TowerSource, VisionFields
from ebbtide.ops.encoder import MergeRows

_DEFAULTS = siglip.DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_PROJECTION = Name("connector.modality_projection.proj", "mm.model.fc")
_TILES_ON_A_SIDE = 4


def take(source: TowerSource) -> Tower:
    encoder = siglip.Siglip(VisionFields(source.config, _DEFAULTS))
    merge_size = source.config.integer("scale_factor", 1, MAX_MERGE_SIZE, default=2)
    if encoder.side % merge_size:
        raise source.config.wrong("scale_factor", f"a divisor of a side's {encoder.side} patches")
    layout = PatchLayout(encoder.patch_size, merge_size)
    patches = encoder.take(source, ("model.vision_model.", "vision_model."), layout)
    shuffled = MergeRows(patches, layout.rows_per_token)
    tensors = source.under(("model.", ""), _PROJECTION)
    embedding = project(tensors, _PROJECTION, shuffled, source.text_width, has_bias=False)
    processor = {
        "max_image_size": {"longest_edge": encoder.tile_size},
        "size": {"longest_edge": _TILES_ON_A_SIDE * encoder.tile_size},
        "image_seq_len": (encoder.side // merge_size) ** 2,
    }
    return Tower([embedding], layout, encoder.taps, processor, tile_size=encoder.tile_size)


FAMILY = TowerFamily(
    "idefics3", take, r"(model\.)?(vision_model|connector)\..*", siglip.PIXEL_DEFAULTS
)
