"""The text model of Qwen3-VL with experts, whose stacks are published as [inputs, outputs]."""

from dataclasses import replace

from ebbtide.models.config import Config
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import llama, mixtral, qwen3, qwen3_5, qwen3_moe, qwen3_vl


def read(config: Config) -> DecoderSpec:
    config.require("norm_topk_prob", True)
    sparse = qwen3_moe.sparse_layers(config)
    moe = mixtral.moe(config, len(sparse), 60, config.width("moe_intermediate_size", 1408))
    moe, mlp = replace(moe, may_be_transposed=True), llama.mlp(config)
    decoder = llama.decoder(
        config,
        [qwen3.attention(config, window=None)] * config.num_layers,
        [moe if index in sparse else mlp for index in range(config.num_layers)],
    )
    return replace(decoder, names=qwen3_5.NAMES)


FAMILY = replace(
    qwen3_vl.FAMILY,
    read=read,
    defaults={"num_key_value_heads": 16, "num_experts_per_tok": 4},
    harmless_keys=(*qwen3_vl.VISION_KEYS, *mixtral.ROUTER_TRAINING_KEYS),
    read_gguf=qwen3_moe.read_gguf,
)
