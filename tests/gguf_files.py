"""Writes GGUF files with the `gguf` package, from checkpoints in the Hugging Face layout.

Tensor names come from that package's table, and values are changed as llama.cpp's converter does.
"""

import json
import re
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.checkpoints import (
    CHAT_TEMPLATE,
    END_TOKEN,
    SPECIAL_TOKENS,
    read_tensors,
    write_checkpoint,
)
from tests.hybrid_gguf_files import ARCHITECTURES, converted_hybrid

_ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
_KEYS = {
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size n_inner",
    "block_count": "num_hidden_layers n_layer",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
# Where the scales lie in a block of each K type, which the package cannot make.
_SCALE_BYTES = {Type.Q4_K: slice(0, 4), Type.Q5_K: slice(0, 4), Type.Q6_K: slice(208, 210)}
# Likewise for the other types that it cannot make: the first byte of a 16-bit scale.
_SCALE_AT = {Type.Q2_K: 80, Type.Q3_K: 108} | {each: 0 for each in Type if each.name[:2] == "IQ"}


def write_gguf(path, metadata, tensors, types=Type.F32, tensors_per_part=0) -> Path:
    """`types` is the matrices', or a function from a matrix's name to it. None drops an entry."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    architecture = metadata.pop("general.architecture", "llama")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        if values is not None:
            stored = types(name) if callable(types) else types
            if values.ndim == 1 or re.search(r"gate_inp|conv(1d)?\.weight|ssm_([ad]$|norm)", name):
                stored = Type.F32
            writer.add_tensor(name, _encoded(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def _encoded(values, stored):
    """A type that the package cannot make gets random blocks of about the same magnitude."""
    try:
        return gguf.quantize(values, stored)
    except NotImplementedError:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[stored]
    random = np.random.default_rng(values.size)
    blocks = random.integers(256, size=(values.size // block_size, block_bytes), dtype=np.uint8)
    if stored in _SCALE_BYTES:
        scales = blocks[:, _SCALE_BYTES[stored]].view(np.float16)
        scales[:, 0] = random.uniform(0.5, 1, len(blocks)) * values.std() / 1000
        scales[:, 1:] = 8 * scales[:, :1]
    elif stored == Type.NVFP4:
        blocks[:, :4] = random.integers(1, 24, size=(len(blocks), 4))
    elif stored in _SCALE_AT:
        scales = random.uniform(0.5, 1, len(blocks))
        _set_scales(blocks, stored, scales)
        _set_scales(blocks, stored, scales * values.std() / gguf.dequantize(blocks, stored).std())
    return blocks.reshape(*values.shape[:-1], -1)


def _set_scales(blocks, stored, scales):
    halves, at = scales.astype(np.float16).view(np.uint16), _SCALE_AT[stored]
    if stored == Type.IQ1_M:  # a quarter of it tops each of the last four words
        words = blocks[:, -8:].view(np.uint16)
        words[:] = words & 0xFFF | (halves[:, None] >> np.uint16([0, 4, 8, 12])) << 12
    else:  # Q2_K's depth follows its scale
        blocks[:, at : at + (4 if stored == Type.Q2_K else 2)].view(np.uint16)[:] = halves[:, None]


def converted(folder):
    """The metadata and the float32 tensors of a checkpoint's GGUF form."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    config |= rope.get("full_attention", rope)
    name = (_ARCHITECTURES | ARCHITECTURES).get(config["model_type"], config["model_type"])
    own = {}
    for key, spellings in _KEYS.items():
        own[key] = next((config[each] for each in spellings.split() if each in config), None)
    own["rope.freq_base_swa"] = rope.get("sliding_attention", {}).get("rope_theta")
    if "layer_types" in config:
        windowed = [each == "sliding_attention" for each in config["layer_types"]]
        own["attention.sliding_window_pattern"] = windowed
    if config["model_type"] in ARCHITECTURES:
        own, tensors = converted_hybrid(folder, own)
    else:
        tensors = _tensors(read_tensors(folder), name, own)
    if "long_factor" in config:
        own["rope.dimension_count"] = 2 * len(config["long_factor"])
        stretch = own["context_length"] / (trained := config["original_max_position_embeddings"])
        own["rope.scaling.attn_factor"] = float(np.sqrt(1 + np.log(stretch) / np.log(trained)))
        for kind in ("short", "long"):
            tensors[f"rope_factors_{kind}.weight"] = np.float32(config[f"{kind}_factor"])
    metadata = {f"{name}.{key}": value for key, value in own.items()}
    return {"general.architecture": name, **metadata, **vocabulary(folder)}, tensors


def _tensors(source, architecture, own):
    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.TensorNameMap(number, own["block_count"])
    experts = {}
    for name in sorted(source, key=lambda name: (len(name), name)):
        if re.search(r"experts\.\d+", name):
            stack = re.sub(r"experts\.\d+", "experts", name)
            if "block_sparse_moe" in stack:  # the table has these under Mistral's own names
                stack = stack.removeprefix("model.").replace("block_sparse_moe", "feed_forward")
            experts.setdefault(stack, []).append(source.pop(name))
    source |= {name: np.stack(matrices) for name, matrices in experts.items()}
    tensors = {}
    for name, stored in source.items():
        values = stored.astype(np.float32)
        if architecture in ("llama", "smollm3") and re.search("[qk]_proj", name):
            heads = own["attention.head_count" if "q_proj" in name else "attention.head_count_kv"]
            halves = values.reshape(heads, 2, -1, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        elif architecture.startswith("gemma") and name.endswith("norm.weight"):
            values += 1
        elif architecture == "gpt2" and ".c_" in name:
            values = values.T.copy()
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    return tensors


def vocabulary(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in SPECIAL_TOKENS else 1 for token in tokens],
        "tokenizer.ggml.merges": [
            merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]
        ],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": END_TOKEN,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def save_in_small_types(folder):
    """A folder with one GGUF file, whose matrices are in Q2_K, Q3_K, IQ3_S, IQ4_NL and IQ4_XS."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    source = write_checkpoint(folder / "source", **sizes)

    def type_of(name):
        types = {"attn_v": Type.IQ4_XS, "attn_output": Type.IQ4_NL, "ffn_down": Type.IQ3_S}
        types |= dict.fromkeys(("ffn_gate", "ffn_up", "token_embd"), Type.Q2_K)
        return types.get(name.split(".")[-2], Type.Q3_K)

    return convert(source, folder / "m.gguf", type_of)


def convert(folder, path, types=Type.F32, **options) -> Path:
    return write_gguf(path, *converted(folder), types, **options)
