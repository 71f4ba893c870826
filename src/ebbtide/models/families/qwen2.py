"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and perhaps a window in later layers."""

from dataclasses import replace

from ebbtide.models.config import Config, Family
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import llama

DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096}


def windows(config: Config) -> list[int | None]:
    first = config.integer("max_window_layers", 0, 2**63, 28)
    return config.windows(lambda index: index >= first, config.boolean("use_sliding_window", False))


def read(config: Config) -> DecoderSpec:
    mixers = [replace(llama.attention(config, each), qkv_bias=True) for each in windows(config)]
    return llama.decoder(config, mixers, [llama.mlp(config)] * config.num_layers)


FAMILY = Family(read, context=32_768, defaults=DEFAULTS)
