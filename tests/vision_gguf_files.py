"""The GGUF form of `vision_checkpoints.py`'s models, as llama.cpp or Ollama writes it.

`benchmarks/image_gguf.py` tries the same models through llama.cpp's own converter.
"""

import functools
import json
import re
import tempfile

import numpy as np

from tests.checkpoints import copy_checkpoint, read_tensors, write_json, write_tensors
from tests.gguf_files import converted
from tests.listed_gguf_files import converted_by_list
from tests.vision_checkpoints import OF_TOWER, PROCESSORS, VOCAB_SIZE, kind_of, vision_model

# GGUF cannot hold some of what the tiny models have.
_TEXT_CHANGES = {
    "gemma3": {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6},
    "qwen3_vl_moe": {"mlp_only_layers": [], "moe_intermediate_size": 96},
}
_PROJECTORS = {"idefics3": "idefics3", "qwen3_vl": "qwen3vl_merger", "gemma3": "gemma3"}
_CONTROL, _UNUSED = 3, 5
_NAMES = {
    r"^(model\.)?(visual|vision_tower|vision_model|vision_embedder)\.(vision_model\.)?": "v.",
    r"\.linear\.": ".",
    r"(encoder\.layers|blocks)\.": "blk.",
    r"embeddings\.patch_embedding|patch_embed\.proj|patch_embedder\.input_proj|patch_dense": (
        "patch_embd"
    ),
    r"embeddings\.position_embedding|pos_embed\b": "position_embd",
    r"patch_embedder\.position_embedding_table|pos_embedding": "position_embd.weight",
    r"patch_ln(\d)": r"patch_norm.\1",
    r"pos_norm": "patch_norm.3",
    r"post_layernorm|merger\.norm": "post_ln",
    r"self_attn\.o(ut)?_proj|attn\.proj": "attn_out",
    r"self_attn\.([qkv])(_proj)?": r"attn_\1",
    r"attn\.qkv": "attn_qkv",
    r"\.(layer_norm1|norm1|input_layernorm)": ".ln1",
    r"\.(layer_norm2|norm2|pre_feedforward_layernorm)": ".ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"mlp\.((linear_)?fc1|up_proj)": "ffn_up",
    r"mlp\.((linear_)?fc2|down_proj)": "ffn_down",
    r"mlp\.gate_proj": "ffn_gate",
    r"v\.merger\.linear_fc1": "mm.0",
    r"v\.merger\.linear_fc2": "mm.2",
    r"linear_fc": "fc",
    r".*modality_projection\.proj": "mm.model.fc",
    r".*(mm_input_projection_weight|embedding_projection\.weight)": "mm.input_projection.weight",
    r".*mm_soft_emb_norm": "mm.soft_emb_norm",
}
_OLLAMA_NAMES = {
    "gemma3": {
        "patch_embd": "patch_embedding",
        "position_embd": "position_embedding",
        "post_ln": "post_layernorm",
        r"\.ln": ".layer_norm",
        "attn_out": "attn_output",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
        r"^mm\.": "mm.mm_",
    },
    "qwen3_vl": {
        "patch_embd": "patch_embed",
        "position_embd": "pos_embed",
        "post_ln": "merger.norm",
        r"\.ln": ".norm",
        r"\.fc": ".linear_fc",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
        r"mm\.0": "v.merger.linear_fc1",
        r"mm\.2": "v.merger.linear_fc2",
    },
    "gemma4": {},
}


@functools.cache
def model_for_gguf(family):
    return vision_model(family, num_heads=8, text=_TEXT_CHANGES.get(family))


def sizes_for_gguf(family):
    """The `mm_processor_kwargs` for what its processor's config has, and an mmproj has not."""
    kind = kind_of(family)
    key = {"qwen3_vl": "size", "gemma4": "max_soft_tokens"}.get(kind)
    return {"mm_processor_kwargs": key and {key: PROCESSORS[kind][key]}}


def _renamed(name, replacements):
    for pattern, replacement in replacements.items():
        name = re.sub(pattern, replacement, name)
    return name


def _is_of_tower(name):
    return any(part in name for part in OF_TOWER)


def text_parts(source, family):
    """The metadata and the tensors of its text model."""
    config = json.loads((source / "config.json").read_text())["text_config"]
    model_type = config["model_type"]
    plain = {"qwen3_vl_text": "qwen3", "gemma4_unified_text": "gemma4_text"}.get(model_type)
    folder = copy_checkpoint(source, tempfile.mkdtemp(dir=source.parent))
    write_json(folder / "config.json", config | {"model_type": plain or model_type})
    prefixes = {r"^language_model\.": "", r"^model\.(language|text)_model\.": "model."}
    whole = read_tensors(source).items()
    write_tensors(
        folder, {_renamed(name, prefixes): t for name, t in whole if not _is_of_tower(name)}
    )
    metadata, tensors = (converted_by_list if kind_of(family) == "gemma4" else converted)(folder)

    if family == "qwen3_vl":
        metadata = {re.sub(r"^qwen3\.", "qwen3vl.", key): each for key, each in metadata.items()}
        metadata |= {"general.architecture": "qwen3vl", "qwen3vl.n_deepstack_layers": 2}
    if section := config["rope_parameters"].get("mrope_section"):
        metadata[f"{metadata['general.architecture']}.rope.dimension_sections"] = [*section, 0]
    tokens, kinds = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    added = json.loads((source / "tokenizer.json").read_text())["added_tokens"]
    tokens += [each["content"] for each in added if each["id"] >= len(tokens)]
    kinds += [_CONTROL] * (len(tokens) - len(kinds)) + [_UNUSED] * (VOCAB_SIZE - len(tokens))
    tokens += [f"[PAD{at}]" for at in range(len(tokens), VOCAB_SIZE)]
    return metadata, tensors


def _tower(source, family):
    """Its keys and its tensors, with Qwen's kernel and deepstack still as safetensors has them."""
    config, kind = json.loads((source / "config.json").read_text()), kind_of(family)
    vision = config["vision_config"]
    keys = {
        "embedding_length": vision.get("hidden_size") or vision["mm_embed_dim"],
        "block_count": vision.get("depth") or vision.get("num_hidden_layers", 0),
        "attention.head_count": vision.get("num_heads") or vision.get("num_attention_heads", 0),
        "patch_size": vision["patch_size"],
        "image_size": vision.get("image_size", 224),
        "projector.scale_factor": 2 if kind in ("idefics3", "gemma3") else None,
        "preproc_image_size": PROCESSORS[kind]["size"]["longest_edge"]
        if kind == "idefics3"
        else None,
        **{key: PROCESSORS[kind][key] for key in ("image_mean", "image_std")},
    }
    tensors = {
        _renamed(name, _NAMES): np.atleast_1d(values.astype(np.float32))
        for name, values in read_tensors(source).items()
        if _is_of_tower(name) and ".head." not in name
    }
    if kind == "gemma3":
        tensors["mm.soft_emb_norm.weight"] += 1
    elif family == "gemma4_unified":
        order = np.arange(3 * 36).reshape(36, 3).T.ravel()  # channels first
        for name in ("patch_embd.weight", "patch_norm.1.weight", "patch_norm.1.bias"):
            tensors[f"v.{name}"] = tensors[f"v.{name}"][..., order]
        tensors["v.position_embd.weight"] = tensors["v.position_embd.weight"].swapaxes(0, 1)
    elif kind == "gemma4":
        kernel = tensors["v.patch_embd.weight"].reshape(-1, 2, 2, 3)
        tensors["v.patch_embd.weight"] = kernel.transpose(0, 3, 1, 2)
    return keys, tensors, vision.get("deepstack_visual_indexes", [])


def _contiguous(tensors):
    return {name: np.ascontiguousarray(values) for name, values in tensors.items()}


def mmproj_parts(source, family):
    keys, tensors, deepstack = _tower(source, family)
    metadata = {f"clip.vision.{key}": value for key, value in keys.items()}
    metadata |= {"general.architecture": "clip", "general.type": "mmproj"}
    if (kind := kind_of(family)) == "gemma4":
        metadata["clip.vision.projector_type"] = "gemma4uv" if "unified" in family else "gemma4v"
        tensors["a.blk.0.ln1.weight"] = tensors["mm.a.input_projection.weight"] = np.ones(4, "f4")
    else:
        metadata["clip.projector_type"] = _PROJECTORS[kind]
    if kind == "qwen3_vl":
        frames = tensors["v.patch_embd.weight"].transpose(2, 0, 1, 3, 4)
        tensors["v.patch_embd.weight"], tensors["v.patch_embd.weight.1"] = frames
        by_layer = {rf"_merger_list\.{at}\.": f".{layer}." for at, layer in enumerate(deepstack)}
        tensors = {_renamed(name, by_layer): values for name, values in tensors.items()}
    return metadata, _contiguous(tensors)


def ollama_parts(source, family):
    """The text model and its tower in one file."""
    metadata, text = text_parts(source, family)
    (keys, tensors, deepstack), kind = _tower(source, family), kind_of(family)
    if kind == "qwen3_vl":
        keys["deepstack_visual_indexes"] = deepstack or None
        tensors["v.patch_embd.weight"] = tensors["v.patch_embd.weight"].reshape(-1, 2, 4, 4)
        for name in [name for name in tensors if "attn_qkv" in name]:
            parts = zip("qkv", np.split(tensors.pop(name), 3), strict=True)
            tensors |= {name.replace("qkv", letter): part for letter, part in parts}
    if kind == "gemma4":
        tensors["v.clamp_data"] = np.ones(4, np.float32)
    names = _OLLAMA_NAMES[kind] | {"_merger_list": "_merger"}
    tensors = {_renamed(name, names): values for name, values in tensors.items()}
    architecture = metadata["general.architecture"]
    metadata |= {f"{architecture}.vision.{key}": value for key, value in keys.items()}
    return metadata, text | _contiguous(tensors)
