"""Phi-3 and Phi-4: Mistral with stacked matrices, and RoPE on perhaps a part of each head."""

from dataclasses import replace
from typing import Any

from ebbtide.models.config import Config, Family
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import llama
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.tensors import Name


def read(config: Config) -> DecoderSpec:
    qkv = (Name("self_attn.qkv_proj", "attn_qkv"),)
    mixers = [replace(llama.attention(config, window), qkv=qkv) for window in config.windows()]
    mlp = replace(llama.mlp(config), up=(Name("mlp.gate_up_proj", "ffn_up"),))
    return llama.decoder(config, mixers, [mlp] * config.num_layers)


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    trained = keys.count("rope.scaling.original_context_length", keys.count("context_length"))
    return keys.llama_config() | {
        "original_max_position_embeddings": trained,
        "sliding_window": keys.get("attention.sliding_window") or None,
    }


FAMILY = Family(
    read,
    context=4096,
    defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
    harmless_keys=("auto_map", "full_attn_mod", "interpolate_factor"),
    partial_rotary=True,
    read_gguf=read_gguf,
)
