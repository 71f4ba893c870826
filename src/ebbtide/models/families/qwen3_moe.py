"""Qwen3-MoE: Qwen3's attention, and Mixtral's experts in all layers or in some."""

from dataclasses import replace
from typing import Any

from ebbtide.models.config import MAX_LAYERS, Config, Family
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import llama, mixtral, qwen2, qwen3
from ebbtide.models.gguf_config import GgufKeys


def sparse_layers(config: Config) -> set[int]:
    dense_layers = config.layer_numbers("mlp_only_layers", ())
    step = config.integer("decoder_sparse_step", 1, MAX_LAYERS, 1)
    return set(range(step - 1, config.num_layers, step)).difference(dense_layers)


def read(config: Config) -> DecoderSpec:
    sparse = sparse_layers(config)
    moe = mixtral.moe(config, len(sparse), 128, config.width("moe_intermediate_size", 768))
    moe = replace(moe, renormalize=config.boolean("norm_topk_prob", False))
    mlp = llama.mlp(config)
    windows = config.windows(enabled=config.boolean("use_sliding_window", False))
    return llama.decoder(
        config,
        [qwen3.attention(config, window) for window in windows],
        [moe if index in sparse else mlp for index in range(config.num_layers)],
    )


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    own = {
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }
    return keys.llama_config() | keys.moe_config() | own


FAMILY = Family(
    read,
    context=32_768,
    defaults=qwen2.DEFAULTS | {"num_key_value_heads": 4, "num_experts_per_tok": 8},
    harmless_keys=(
        *(*mixtral.ROUTER_TRAINING_KEYS, "max_window_layers"),
        *("qkv_bias", "shared_expert_intermediate_size"),  # their tensors would be left over
    ),
    read_gguf=read_gguf,
)
