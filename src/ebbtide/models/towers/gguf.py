"""Makes of a projector's metadata what its source model's configs said of the tower.

Values are checked here for their type alone. The towers check their ranges.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ebbtide.models.config import MAX_LAYERS
from ebbtide.models.families.gemma2 import NORM_OFFSET
from ebbtide.types.checks import shown
from ebbtide.weights.gguf.checkpoint import GgufCheckpoint
from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.gguf.projector import KEYS, TYPES_BY_ARCHITECTURE, projector_type
from ebbtide.weights.gguf.tensors import GgufTensor

# Not those for sound, nor Ollama's second copy of Gemma 4's clamps.
TENSORS = r"(v\.(?!clamp_data$)|mm\.(?!a\.)).*"
_LARGEST = 2**32 - 1
_MROPE_KEYS = ("rope.dimension_sections", "rope.mrope_section", "mrope_sections")
_MOST_SECTIONS = 4


class Restored(NamedTuple):
    tower: str  # its module
    config: dict[str, Any]
    processor: dict[str, Any]  # what differs from the family's usual one


class _Keys:
    def __init__(self, projector: GgufModel, model: GgufModel) -> None:
        self.projector, self.model = projector, model
        self._fields = projector.fields()

    def get(self, key: str, default: Any = None) -> Any:
        return self._fields.get(KEYS + key, default)

    def count(self, key: str, default: int | None = None) -> int:
        return self._fields.integer(KEYS + key, 1, _LARGEST, default)

    def length(self, name: str, axis: int) -> int:
        """Of a matrix, or of a stack of them."""
        if (tensor := self.projector.tensors.get(name)) is None or len(tensor.shape) < 2:
            raise self._fields.error(f"it is missing matrix {name}.")
        return tensor.shape[axis]

    @property
    def epsilon(self) -> Any:
        return self.get("attention.layer_norm_epsilon", 1e-6)

    def transformer(self) -> dict[str, Any]:
        if self._fields.get("clip.use_silu"):
            raise self._fields.wrong("clip.use_silu", "false in this tower")
        return {
            "hidden_size": self.count("embedding_length"),
            "intermediate_size": self.length("v.blk.0.ffn_up.weight", 0),
            "num_hidden_layers": self.count("block_count"),
            "num_attention_heads": self.count("attention.head_count"),
            "patch_size": self.count("patch_size"),
        }

    def siglip(self) -> dict[str, Any]:
        own = {"image_size": self.count("image_size"), "layer_norm_eps": self.epsilon}
        return self.transformer() | own

    def normalization(self) -> dict[str, Any]:
        return {
            key: self.projector.array(KEYS + key, False, 3).numbers().tolist()
            for key in ("image_mean", "image_std")
            if getattr(self.get(key), "count", None)  # Ollama may write an empty list
        }


def _idefics3(keys: _Keys) -> Restored:
    config = {"vision_config": keys.siglip(), "scale_factor": keys.count("projector.scale_factor")}
    longest = keys.get("preproc_image_size")
    return Restored("idefics3", config, {"size": {"longest_edge": longest}} if longest else {})


def _gemma3(keys: _Keys) -> Restored:
    side = keys.count("image_size") // keys.count("patch_size")
    num_tokens = (side // keys.count("projector.scale_factor", 4)) ** 2
    config = {"vision_config": keys.siglip(), "mm_tokens_per_image": num_tokens}
    return Restored("gemma3", config, {})


def _gemma4(keys: _Keys) -> Restored:
    vision, tensors = keys.transformer(), keys.projector.tensors
    head_size = max(keys.length("v.blk.0.attn_q.weight", 0) // vision["num_attention_heads"], 1)
    vision |= {
        "head_dim": head_size,
        "num_key_value_heads": keys.length("v.blk.0.attn_k.weight", 0) // head_size,
        "rms_norm_eps": keys.epsilon,
        "pooling_kernel_size": keys.count("projector.scale_factor", 3),
        "position_embedding_size": keys.length("v.position_embd.weight", -2),
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in tensors,
        "standardize": "v.std_bias" in tensors,
    }
    return Restored("gemma4", {"vision_config": vision, "pad_token_id": _pad_token(keys)}, {})


def _gemma4_unified(keys: _Keys) -> Restored:
    vision = {
        "mm_embed_dim": keys.count("embedding_length"),
        "mm_posemb_size": keys.length("v.position_embd.weight", -2),
        "patch_size": keys.count("patch_size"),
        "pooling_kernel_size": keys.count("projector.scale_factor", 3),
        "rms_norm_eps": keys.epsilon,
    }
    config = {"vision_config": vision, "pad_token_id": _pad_token(keys)}
    return Restored("gemma4_unified", config, {})


def _pad_token(keys: _Keys) -> Any:
    return keys.model.metadata.get("tokenizer.ggml.padding_token_id")


def _qwen3_vl(keys: _Keys) -> Restored:
    vision, model = keys.transformer(), keys.model
    mergers = (re.match(r"v\.deepstack\.(\d{1,4})\.", name) for name in keys.projector.tensors)
    vision |= {
        "depth": vision["num_hidden_layers"],
        "num_heads": vision["num_attention_heads"],
        "spatial_merge_size": keys.count("spatial_merge_size", 2),
        "num_position_embeddings": keys.length("v.position_embd.weight", 0),
        "deepstack_visual_indexes": sorted({int(found[1]) for found in mergers if found}),
        "rope_theta": keys.get("rope.freq_base"),
    }
    architecture = model.architecture()
    num_deepstack = len(vision["deepstack_visual_indexes"])
    key = f"{architecture}.n_deepstack_layers"
    if model.fields().integer(key, 0, MAX_LAYERS, num_deepstack) != num_deepstack:
        raise keys.projector.fields().error(
            f"it has {num_deepstack} deepstack layers, and its model {model.metadata[key]}."
        )
    rope = {}
    for key in (f"{architecture}.{each}" for each in _MROPE_KEYS):
        if key in model.metadata and (section := model.array(key, False)).count:
            rope = {"mrope_section": section.first(_MOST_SECTIONS).numbers().tolist()}
    model_type = "qwen3_vl" if architecture.startswith("qwen3vl") else "qwen3_5"
    config = {"model_type": model_type, "vision_config": vision, "rope_parameters": rope}
    areas = {"min_pixels": keys.get("image_min_pixels"), "max_pixels": keys.get("image_max_pixels")}
    return Restored("qwen3_vl", config, {key: area for key, area in areas.items() if area})


_READERS: dict[str, Callable[[_Keys], Restored]] = {
    "idefics3": _idefics3,
    "gemma3": _gemma3,
    "gemma4v": _gemma4,
    "gemma4uv": _gemma4_unified,
    "qwen3vl_merger": _qwen3_vl,
}


def restore_configs(projector: GgufModel, model: GgufModel) -> Restored:
    kind, architecture = projector_type(projector), model.architecture()
    if kind is None:
        raise projector.fields().error("it holds no vision tower.")
    if kind not in TYPES_BY_ARCHITECTURE.get(architecture, ()):
        raise projector.fields().error(
            f"a projector of type {shown(kind)} is not supported with a {architecture} model."
        )
    keys = _Keys(projector, model)
    restored = _READERS[kind](keys)
    return restored._replace(processor=restored.processor | keys.normalization())


def open_projector(projector: GgufModel) -> GgufCheckpoint:
    return GgufCheckpoint(projector, _restore_tensor)


def _restore_tensor(tensor: GgufTensor) -> GgufTensor:
    has_offset = tensor.name == "mm.soft_emb_norm.weight"
    return replace(tensor, added=NORM_OFFSET) if has_offset else tensor
