"""A GGUF model's vision tower, which llama.cpp calls its projector and keeps in an mmproj file.

Ollama keeps it in the model's own file, under other names. Both come out as llama.cpp writes them
today.
"""

import copy
import re
from dataclasses import replace
from typing import Any

from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.gguf.tensors import GgufTensor
from ebbtide.weights.stored import by_name

KEYS = "clip.vision."
# The projector that each architecture of a text model has.
TYPES_BY_ARCHITECTURE = {
    "llama": ("idefics3",),
    "gemma3": ("gemma3",),
    "gemma4": ("gemma4v", "gemma4uv"),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), ("qwen3vl_merger",)),
}
_OLLAMA_KEYS = {"shortest_edge": "image_min_pixels", "longest_edge": "image_max_pixels"}
_OLLAMA_NAMES = {
    r"^v\.patch_embed(ding)?\.": "v.patch_embd.",
    r"^v\.(pos_embed|position_embedding)\.": "v.position_embd.",
    r"^v\.(post_layernorm|merger\.norm)\.": "v.post_ln.",
    r"^v\.merger\.linear_fc1\.": "mm.0.",
    r"^v\.merger\.linear_fc2\.": "mm.2.",
    r"^mm\.mm_": "mm.",
    r"\.(?:layer_)?norm([12])\.": r".ln\1.",
    r"\.attn_output\.": ".attn_out.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
    r"\.linear_fc([12])\.": r".fc\1.",
}
_PATCH_KERNEL, _FIRST_UP = "v.patch_embd.weight", "v.blk.0.ffn_up.weight"


def may_have_projector(model: GgufModel) -> bool:
    return str(model.metadata.get("general.architecture")) in TYPES_BY_ARCHITECTURE


def projector_type(projector: GgufModel) -> Any:
    """A file that also has a tower for sound names each one's apart."""
    metadata = projector.metadata
    return metadata.get(f"{KEYS}projector_type", metadata.get("clip.projector_type"))


def from_mmproj(file: GgufModel) -> GgufModel:
    """Older converters gave each of an MLP's two matrices the other's name."""
    width, up = file.metadata.get(f"{KEYS}embedding_length"), file.tensors.get(_FIRST_UP)
    if up is None or up.shape[-1] == width:
        return file
    other = {"up": "down", "down": "up"}
    swap = re.compile(r"(?<=\.ffn_)(up|down)(?=\.)")
    tensors = [
        replace(tensor, name=swap.sub(lambda found: other[found[1]], name))
        if name.startswith("v.")
        else tensor
        for name, tensor in file.tensors.items()
    ]
    return _with_contents(file, file.metadata, tensors)


def from_ollama(model: GgufModel) -> GgufModel:
    """`model` has `tower_tensors`, and an architecture of `TYPES_BY_ARCHITECTURE`."""
    architecture = model.architecture()
    prefix = f"{architecture}.vision."
    own = {
        key.removeprefix(prefix): v for key, v in model.metadata.items() if key.startswith(prefix)
    }
    metadata = {KEYS + _OLLAMA_KEYS.get(key, key): value for key, value in own.items()}
    metadata[f"{KEYS}projector_type"] = TYPES_BY_ARCHITECTURE[architecture][0]
    renames = dict(_OLLAMA_NAMES)
    if "deepstack_visual_indexes" in own:  # its mergers go by their order, and not by their layer
        layers = model.array(f"{prefix}deepstack_visual_indexes", of_strings=False)
        for index, layer in enumerate(layers.first(len(model.tower_tensors)).numbers().tolist()):
            renames[rf"^v\.deepstack_merger\.{index}\."] = f"v.deepstack.{layer}."
    tensors = []
    for name, tensor in model.tower_tensors.items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        shape = tensor.shape
        # GGUF has four axes at most, so a kernel over frames has its first two in one.
        if name == _PATCH_KERNEL and architecture.startswith("qwen") and not shape[0] % 3:
            shape = (shape[0] // 3, 3, *shape[1:])
        tensors.append(replace(tensor, name=name, shape=shape))
    return _with_contents(model, metadata, tensors)


def _with_contents(
    file: GgufModel, metadata: dict[str, Any], tensors: list[GgufTensor]
) -> GgufModel:
    changed = copy.copy(file)
    changed.metadata, changed.tensors = metadata, by_name(tensors)
    return changed
