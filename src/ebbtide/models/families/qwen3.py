"""Qwen3: Qwen2 with a norm on each head's queries and keys in place of the biases."""

from dataclasses import replace

from ebbtide.models.config import Config, Family
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import llama, qwen2
from ebbtide.models.layers.attention import AttentionSpec


def attention(config: Config, window: int | None) -> AttentionSpec:
    config.require("use_qk_norm", True)  # Qwen3-Coder states it
    plain = llama.attention(config, window, config.boolean("attention_bias", False))
    return replace(plain, qk_norms=llama.qk_norms(config))


def read(config: Config) -> DecoderSpec:
    mixers = [attention(config, window) for window in qwen2.windows(config)]
    return llama.decoder(config, mixers, [llama.mlp(config)] * config.num_layers)


FAMILY = Family(read, context=32_768, defaults=qwen2.DEFAULTS | {"head_dim": 128})
