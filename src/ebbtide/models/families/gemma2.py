"""Gemma 2: a norm on both sides of each block, windows in every other layer, and softcaps."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ebbtide.models.config import Config, Family
from ebbtide.models.decoder import DecoderNames, DecoderSpec, LayerSpec
from ebbtide.models.families import llama
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.attention import AttentionSpec
from ebbtide.models.layers.norms import BlockNorms, NormSpec
from ebbtide.models.tensors import Name
from ebbtide.weights.gguf.header import StoredArray
from ebbtide.weights.gguf.tensors import GgufTensor

NORM_OFFSET = 1.0
# A multimodal config leaves out whatever equals these, sizes too.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def attention(config: Config, window: int | None) -> AttentionSpec:
    plain = llama.attention(config, window, config.boolean("attention_bias", False))
    return replace(plain, scale=config.number("query_pre_attn_scalar", 1e-6, 1e9, 256) ** -0.5)


def decoder(config: Config, names: DecoderNames, mixers: Sequence[AttentionSpec]) -> DecoderSpec:
    def norm(name: Name) -> NormSpec:
        return llama.norm(config, name, NORM_OFFSET)

    mixer_norms = BlockNorms(
        on_input=norm(llama.INPUT_NORM),
        on_output=norm(Name("post_attention_layernorm", "post_attention_norm")),
    )
    mlp_norms = BlockNorms(
        on_input=norm(Name("pre_feedforward_layernorm", "ffn_norm")),
        on_output=norm(Name("post_feedforward_layernorm", "post_ffw_norm")),
    )
    mlp = llama.mlp(config, activation_key="hidden_activation")
    layers = [LayerSpec(mixer, mlp, mixer_norms, mlp_norms) for mixer in mixers]
    return replace(
        config.decoder(names, layers, after_layers=[norm(llama.FINAL_NORM)]),
        embedding_scale=math.sqrt(config.hidden_size),
        logit_softcap=config.softcap("final_logit_softcapping"),
    )


def read(config: Config) -> DecoderSpec:
    period = config.integer("sliding_window_pattern", 2, 2, default=2)
    windows = config.windows(lambda index: (index + 1) % period > 0)
    softcap = config.softcap("attn_logit_softcapping")
    mixers = [replace(attention(config, window), softcap=softcap) for window in windows]
    return decoder(config, llama.NAMES, mixers)


def gguf_config(keys: GgufKeys, layers_of_27b: int, window: int | None) -> dict[str, Any]:
    config = keys.llama_config()
    # The file lacks the scores' scale. Only the 27B models take it from the hidden size.
    config["query_pre_attn_scalar"] = config["head_dim"]
    if config["num_hidden_layers"] == layers_of_27b:
        config["query_pre_attn_scalar"] = config["hidden_size"] // config["num_attention_heads"]
    config["sliding_window"] = keys.get("attention.sliding_window", window) or None
    key = "attention.sliding_window_pattern"
    if isinstance(keys.get(key), StoredArray):
        config["layer_types"] = keys.layer_types(period=2)
    elif keys.get(key) is not None:
        config["sliding_window_pattern"] = keys.count(key)
    return config


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    return gguf_config(keys, layers_of_27b=46, window=4096) | {
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30) or None,
    }


def restore_gguf(keys: GgufKeys, tensor: GgufTensor) -> GgufTensor:
    is_norm = tensor.name.endswith("norm.weight")
    return replace(tensor, added=NORM_OFFSET) if is_norm else tensor


FAMILY = Family(
    read,
    context=8192,
    defaults=DEFAULTS
    | {"vocab_size": 256_000, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    harmless_keys=("hidden_act", "sliding_window_size"),
    read_gguf=read_gguf,
    restore_gguf=restore_gguf,
)
