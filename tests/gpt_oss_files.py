"""Tiny gpt-oss checkpoints with their experts in MXFP4, as safetensors and as GGUF."""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoints import edit_json, read_tensors, write_tensors
from tests.families import reference_model, save_model
from tests.gguf_files import vocabulary, write_gguf

SKIPPED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
# Odd numbers of groups, which also end within a block of the kernels.
SIZES = {"num_heads": 8, "hidden_size": 160, "intermediate_size": 96}


def blocks_and_scales(matrices):
    """Of [experts, outputs, inputs], as the gguf package rounds them."""
    groups = gguf.quantize(matrices, Type.MXFP4).reshape(*matrices.shape[:2], -1, 17)
    codes = np.concatenate([groups[..., 1:] & 15, groups[..., 1:] >> 4], axis=-1)
    return codes[..., ::2] | codes[..., 1::2] << 4, groups[..., 0].copy()


def save_in_mxfp4(folder, skipped_layers=(), **changes):
    """Returns the model in transformers, with the values that it reads from those codes."""
    model = reference_model("gpt_oss", **SIZES | changes)
    tensors = read_tensors(save_model(model, folder))
    skipped = [f"model.layers.{index}.mlp" for index in skipped_layers]
    for name, parameter in model.named_parameters():
        if parameter.ndim == 3 and not name.startswith(tuple(skipped)):
            stored = blocks_and_scales(parameter.data.mT.contiguous().numpy())
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = stored
            del tensors[name]
            parameter.data = convert_moe_packed_tensors(*map(torch.from_numpy, stored)).float()
    write_tensors(folder, tensors, shards=2)
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": SKIPPED + skipped}
    edit_json(Path(folder) / "config.json", quantization_config=scheme)
    return model


def converted(model, folder):
    """The metadata and the float32 tensors, as llama.cpp's converter lays them out."""
    config = json.loads((folder / "config.json").read_text())
    rope = config["rope_parameters"]
    own = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "expert_feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config["sliding_window"],
        "expert_count": config["num_local_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.type": rope["rope_type"],
        "rope.scaling.yarn_beta_fast": rope["beta_fast"],
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
    }
    names, tensors = gguf.TensorNameMap(gguf.MODEL_ARCH.GPT_OSS, own["block_count"]), {}
    for name, parameter in model.named_parameters():
        values = parameter.data.numpy()
        values = values.swapaxes(1, 2) if values.ndim == 3 else values
        name = name.replace("_bias", ".bias") if name.endswith("bias") else name
        name += "" if name.endswith((".bias", ".weight")) else ".weight"
        parts = {name: values}
        if "gate_up" in name:
            halves = {"gate": values[:, ::2], "up": values[:, 1::2]}
            parts = {name.replace("gate_up", part): half for part, half in halves.items()}
        for part, half in parts.items():
            stored = names.get_name(part, try_suffixes=(".weight", ".bias"))
            tensors[stored.replace("ffn_norm", "post_attention_norm")] = half.copy()
    metadata = {f"gpt-oss.{key}": value for key, value in own.items()}
    return {"general.architecture": "gpt-oss", **metadata, **vocabulary(folder)}, tensors


def write_as_gguf(path, metadata, tensors, experts=Type.MXFP4, others=Type.BF16):
    def type_of(name):
        return Type.F32 if name.endswith("bias") else experts if "_exps" in name else others

    return write_gguf(path, metadata, tensors, type_of)
