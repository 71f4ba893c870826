"""Granite: Llama with four multipliers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ebbtide.models.config import Config, Family
from ebbtide.models.decoder import DecoderSpec, FeedForward, Mixer
from ebbtide.models.families import llama
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.attention import AttentionSpec


def attention(config: Config, usual_positions: str = "rope") -> AttentionSpec:
    config.require("position_embedding_type", "nope", "rope")
    has_rope = config.get("position_embedding_type", usual_positions) == "rope"
    return replace(
        llama.attention(config, has_bias=config.boolean("attention_bias", False)),
        scale=config.factor("attention_multiplier"),
        rope=config.rope if has_rope else None,
    )


def decoder(config: Config, mixers: Sequence[Mixer], feed_forward: FeedForward) -> DecoderSpec:
    return replace(
        llama.decoder(config, mixers, [feed_forward] * config.num_layers),
        embedding_scale=config.factor("embedding_multiplier"),
        block_scale=config.factor("residual_multiplier"),
        logit_scale=1 / config.factor("logits_scaling"),
    )


def read(config: Config) -> DecoderSpec:
    mlp = llama.mlp(config, config.boolean("mlp_bias", False))
    return decoder(config, [attention(config)] * config.num_layers, mlp)


def gguf_config(keys: GgufKeys) -> dict[str, Any]:
    """The keys of every Granite. One of the hybrids' class with no Mamba2 layer is a plain one."""
    own = {
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else "nope",
        "intermediate_size": keys.count("feed_forward_length"),
        "attention_multiplier": keys.number("attention.scale", 0) or keys.head_size() ** -0.5,
        "embedding_multiplier": keys.number("embedding_scale", 1) or 1,
        "residual_multiplier": keys.number("residual_scale", 1) or 1,
        "logits_scaling": keys.number("logit_scale", 1) or 1,
        "attention_bias": keys.any_layer_has("attn_output.bias"),
    }
    return keys.hybrid_config() | keys.rope_config() | own


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    return gguf_config(keys) | {"mlp_bias": keys.any_layer_has("ffn_down.bias")}


FAMILY = Family(read, context=2048, read_gguf=read_gguf, restore_gguf=llama.restore_gguf)
