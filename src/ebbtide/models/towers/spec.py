"""What a tower is made from, and what its family makes of that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ebbtide.models.config import MAX_WIDTH
from ebbtide.models.tensors import Name, Tensors
from ebbtide.models.towers.patches import PatchLayout, Taps
from ebbtide.ops.trace import Op
from ebbtide.types.vision import ProcessorKind
from ebbtide.weights.checkpoint import Checkpoint
from ebbtide.weights.json_files import Fields

# Each several times the largest that a published model has.
MAX_PATCH_SIZE = 256  # pixels on a side
MAX_MERGE_SIZE = 32  # patches on a side
MAX_TILE_SIZE = 2**13  # pixels on a side


class VisionFields(Fields):
    """config.json's `vision_config`, over transformers' defaults for it."""

    def __init__(self, config: Fields, defaults: Mapping[str, Any]) -> None:
        stated = config.part("vision_config")
        super().__init__({**defaults, **stated.values}, stated.origin)
        for key in ("num_channels", "in_channels"):
            self.integer(key, 3, 3, default=3)

    def width(self, key: str) -> int:
        return self.integer(key, 1, MAX_WIDTH)

    def epsilon(self, key: str) -> float:
        return self.number(key, 0, 1, default=1e-6)

    def rope_theta(self, default: float) -> float:
        rope = self.part("rope_parameters")
        if rope.get("rope_type", "axial") not in ("axial", "default"):  # the second is older
            raise rope.wrong("rope_type", "axial")
        return rope.number("rope_theta", 1.001, 1e30, self.get("rope_theta", default))


@dataclass(frozen=True)
class TowerSource:
    config: Fields  # config.json. For GGUF, what its source model's said of the tower.
    checkpoint: Checkpoint
    text_width: int

    def under(self, prefixes: Sequence[str], probe: Name, gguf_prefix: str = "") -> Tensors:
        """The tensors under the first of the prefixes that has `probe`."""
        if (whole := Tensors(self.checkpoint, gguf_prefix)).is_gguf:
            return whole
        choices = (Tensors(self.checkpoint, prefix) for prefix in prefixes)
        return max(choices, key=lambda each: each.has(probe))


@dataclass(frozen=True)
class Tower:
    outputs: Sequence[Op]  # the embedding, then what each of the decoder's first layers adds
    layout: PatchLayout
    taps: Taps
    # The published model's image processor, for a checkpoint that does not come with one.
    usual_processor: Mapping[str, Any] = field(default_factory=dict)
    tile_size: int | None = None  # these two are as in `VisionConfig`
    max_side: int | None = None
    mrope_section: Sequence[int] = ()  # of the decoder: its frequencies for time, rows and columns
    pad_token: int = 0  # whose per-layer embeddings an image's tokens get


@dataclass(frozen=True)
class TowerFamily:
    kind: ProcessorKind
    take: Callable[[TowerSource], Tower]
    tensors: str  # a regular expression for the whole names of the tower's own in safetensors
    # What transformers' image processor assumes of its normalisation.
    pixel_defaults: Mapping[str, Any]
