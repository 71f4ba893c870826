"""The text model of Qwen3-VL, which is Qwen3 without its windows."""

from dataclasses import replace

from ebbtide.models.config import Config, Family
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import llama, qwen3, qwen3_5

VISION_KEYS = (
    *("vision_config", "image_token_id", "video_token_id"),
    *("vision_start_token_id", "vision_end_token_id"),
)


def read(config: Config) -> DecoderSpec:
    mixers = [qwen3.attention(config, window=None)] * config.num_layers
    decoder = llama.decoder(config, mixers, [llama.mlp(config)] * config.num_layers)
    return replace(decoder, names=qwen3_5.NAMES)


FAMILY = Family(
    read,
    context=128_000,
    defaults={"head_dim": 128, "num_key_value_heads": 32},
    harmless_keys=VISION_KEYS,
    theta=500_000.0,
)
