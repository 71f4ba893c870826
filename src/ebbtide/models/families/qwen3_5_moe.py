"""Qwen3.5 to 3.8 with experts in every layer, beside a shared one that has a gate."""

from dataclasses import replace
from typing import Any

from ebbtide.models.config import Config
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import mixtral, qwen3_5
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.feed_forward import MlpSpec, MoeSpec
from ebbtide.models.tensors import Name


def moe(config: Config, num_layers: int, usual_count: int) -> MoeSpec:
    """`num_layers` is how many layers have experts."""
    gate, up, down = (
        Name(f"mlp.shared_expert.{part}_proj", f"ffn_{part}_shexp")
        for part in ("gate", "up", "down")
    )
    shared_width = config.width("shared_expert_intermediate_size", 512)
    return replace(
        mixtral.moe(config, num_layers, usual_count, config.width("moe_intermediate_size", 512)),
        shared=MlpSpec((gate, up), down, shared_width, config.activation()),
        shared_gate=Name("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    )


def read(config: Config) -> DecoderSpec:
    config.require("norm_topk_prob", True)
    experts = moe(config, config.num_layers, 256)
    return qwen3_5.decoder(config, [experts] * config.num_layers, experts)


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    widths = {
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length"),
    }
    return qwen3_5.gguf_config(keys) | keys.moe_config() | widths


FAMILY = replace(
    qwen3_5.FAMILY,
    read=read,
    defaults=qwen3_5.DEFAULTS | {"num_key_value_heads": 2, "num_experts_per_tok": 8},
    harmless_keys=(*qwen3_5.HARMLESS_KEYS, *mixtral.ROUTER_TRAINING_KEYS, "intermediate_size"),
    read_gguf=read_gguf,
)
