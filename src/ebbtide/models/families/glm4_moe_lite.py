"""GLM-4.7-Flash: DeepSeek-V3 at other sizes, whose config may list the layers with experts."""

from dataclasses import replace

from ebbtide.models.config import Config
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import deepseek_v3

_DEFAULTS = {
    "moe_intermediate_size": 1536,
    "routed_scaling_factor": 1.8,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 4,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 1e-5,
}


def read(config: Config) -> DecoderSpec:
    usual = deepseek_v3.first_dense(config)
    mlp_types = config.layer_types(("dense", "sparse"), usual, key="mlp_layer_types")
    return deepseek_v3.decoder(config, mlp_types, usual_experts=64)


FAMILY = replace(
    deepseek_v3.FAMILY, read=read, context=202_752, defaults=deepseek_v3.DEFAULTS | _DEFAULTS
)
