"""Qwen3-Next: Qwen3.5-MoE with its projections interleaved, and perhaps some dense layers."""

from dataclasses import replace

from ebbtide.models.config import Config
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import llama, mixtral, qwen3_5, qwen3_5_moe, qwen3_moe


def read(config: Config) -> DecoderSpec:
    config.require("use_sliding_window", False)
    sparse_layers = qwen3_moe.sparse_layers(config)
    moe = qwen3_5_moe.moe(config, len(sparse_layers), 512)
    moe = replace(moe, renormalize=config.boolean("norm_topk_prob", True))
    mlp = llama.mlp(config)
    feed_forwards = [moe if index in sparse_layers else mlp for index in range(config.num_layers)]
    return qwen3_5.decoder(config, feed_forwards, moe, interleaved=True)


FAMILY = replace(
    qwen3_5_moe.FAMILY,
    read=read,
    defaults={**qwen3_5_moe.FAMILY.defaults, "num_experts_per_tok": 10, "intermediate_size": 5632},
    harmless_keys=mixtral.ROUTER_TRAINING_KEYS,
)
