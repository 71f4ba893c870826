"""Mistral and Ministral: Llama with a sliding window, in all layers or in some."""

from ebbtide.models.config import Config, Family
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import llama


def read(config: Config) -> DecoderSpec:
    has_bias = config.boolean("attention_bias", False)
    mixers = [llama.attention(config, window, has_bias) for window in config.windows()]
    mlp = llama.mlp(config, config.boolean("mlp_bias", False))
    return llama.decoder(config, mixers, [mlp] * config.num_layers)


FAMILY = Family(read, context=131_072, defaults={"num_key_value_heads": 8, "sliding_window": 4096})
