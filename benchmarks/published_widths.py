"""The models that `real_widths.py` makes: where each one's config comes from, and what is cut."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch


def sharpen_attention(model):
    """Or it would average over all the tokens, to nearly nothing, and its errors would not show."""
    for name, weight in model.named_parameters():
        if name.endswith(
            ("q_proj.weight", "q_b_proj.weight", "q_norm.weight", "q_layernorm.weight")
        ):
            is_offset = "norm" in name and model.config.model_type.startswith("qwen")
            weight.data = (3 * weight.data + 2 * is_offset).bfloat16().float()


def temper_gemma4(model):
    """Its scores have no scale but the keys' norm, and its tied head would favour the input."""
    for name, weight in model.named_parameters():
        if name.endswith("k_norm.weight"):
            weight.data /= 8
        elif name.endswith("model.norm.weight"):
            weight.data *= torch.randn(weight.shape).sign()


@dataclass(frozen=True)
class Widths:
    source: str | dict  # a published config.json, or a config that transformers' defaults fill up
    checked: dict  # what is changed for comparing logits
    timed: dict = field(default_factory=dict)  # and for measuring speed; without it, four layers
    adjust: Callable = sharpen_attention  # the random weights, before comparing
    multimodal: dict | None = None  # the config around it, where that is the only way to save it
    quant: str = "Q4_K_M"  # llama.cpp's name for the small file's type


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


def count(num_layers):
    return {"num_hidden_layers": num_layers}


SLIDING, FULL = "sliding_attention", "full_attention"
QWEN = layers("linear_attention", FULL)
NEMOTRON = {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E"}
QWEN3_4B = {
    "model_type": "qwen3",
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
GEMMA4_E2B = {
    "model_type": "gemma4_text",
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_key_value_heads": 1,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
}
GEMMA4_E4B = GEMMA4_E2B | {
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_key_value_heads": 2,
    "use_double_wide_mlp": False,
}
GEMMA4_12B = {
    "model_type": "gemma4_text",  # gemma4_unified's text model is the same
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "final_logit_softcapping": 30.0,
}
SHARING = layers(SLIDING, FULL, SLIDING, FULL) | {"num_kv_shared_layers": 2}
SHARING_TIMED = layers(*[SLIDING, SLIDING, SLIDING, FULL] * 2) | {"num_kv_shared_layers": 4}
GEMMA4, GEMMA4_TIMED = layers(SLIDING, FULL), layers(SLIDING, SLIDING, FULL)
MUSE_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1} | count(1)
# Its queries' scale grows from 16,384 tokens on, which is brought within the text.
MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0}
MINISTRAL_ROPE |= {"original_max_position_embeddings": 512, "llama_4_scaling_beta": 0.1}
MINISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
# The published config has `truncate` false, which llama.cpp does not read.
GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
GPT_OSS_ROPE |= {"truncate": True}
# By default Granite's multipliers are 1.
MULTIPLIERS = {"embedding_multiplier": 1.5, "residual_multiplier": 0.6, "logits_scaling": 1.3}
MULTIPLIERS |= {"attention_multiplier": 0.07}

MODELS = {
    "Qwen3-4B": Widths(QWEN3_4B, count(2), count(4)),
    "Qwen3-30B-A3B": Widths(
        "Qwen--Qwen3-30B-A3B-FP8.json", count(2) | {"num_experts": 16}, count(3)
    ),
    "Qwen3.5-27B": Widths("Qwen--Qwen3.5-27B.json", QWEN),
    "Qwen3.5-35B-A3B": Widths("Qwen--Qwen3.5-35B-A3B.json", QWEN | {"num_experts": 16}),
    "Qwen3-Next": Widths({"model_type": "qwen3_next"}, QWEN | {"num_experts": 16}),
    "LFM2": Widths({"model_type": "lfm2"}, layers("conv", FULL)),
    "LFM2-MoE": Widths(
        {"model_type": "lfm2_moe"}, layers("conv", FULL) | {"num_dense_layers": 1, "num_experts": 8}
    ),
    "LFM3": Widths({"model_type": "lfm3"}, layers("conv", SLIDING, FULL)),
    "Nemotron-3-Nano": Widths(
        "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16.json", NEMOTRON | {"n_routed_experts": 12}
    ),
    "Nemotron-3-Super": Widths(
        "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8.json", NEMOTRON | {"n_routed_experts": 32}
    ),
    "Granite-4": Widths(
        {"model_type": "granitemoehybrid"},
        # By default each of the few experts is as wide as a dense MLP.
        layers("mamba", "attention") | MULTIPLIERS | {"intermediate_size": 768},
    ),
    # transformers' defaults, with what the published config says of its router and its RoPE.
    "GLM-4.7-Flash": Widths(
        {"model_type": "glm4_moe_lite", "scoring_func": "sigmoid", "first_k_dense_replace": 1}
        | {"rope_theta": 1e6},
        count(2) | {"n_routed_experts": 8},
        count(4),
    ),
    "DeepSeek-V3": Widths(
        "deepseek_v3.json",
        count(2)
        | {"first_k_dense_replace": 1, "n_routed_experts": 8, "n_group": 4}
        | {"topk_group": 2, "num_experts_per_tok": 3},
        count(2) | {"first_k_dense_replace": 1, "n_routed_experts": 32},
    ),
    "Granite": Widths({"model_type": "granite"} | MULTIPLIERS, count(2), count(4)),
    "Granite-MoE": Widths(
        {"model_type": "granitemoeshared"} | MULTIPLIERS,
        count(2) | {"intermediate_size": 768, "shared_intermediate_size": 1024},
    ),
    "Gemma-4-E2B": Widths(GEMMA4_E2B, SHARING, SHARING_TIMED, temper_gemma4),
    "Gemma-4-E4B": Widths(GEMMA4_E4B, SHARING, SHARING_TIMED, temper_gemma4),
    "Gemma-4-12B": Widths(GEMMA4_12B, GEMMA4, GEMMA4_TIMED, temper_gemma4),
    "Gemma-4-26B-A4B": Widths(
        "google--gemma-4-26B-A4B.json", GEMMA4 | {"num_experts": 16}, GEMMA4_TIMED, temper_gemma4
    ),
    "Gemma-4-31B": Widths("nvidia--Gemma-4-31B-IT-NVFP4.json", GEMMA4, GEMMA4_TIMED, temper_gemma4),
    "Muse-Glimmer-30B": Widths(
        "meta-models--Muse-Glimmer-30B.json",
        layers(SLIDING, FULL) | {"layer_rope_theta": [5e5, 0]},
        layers(SLIDING, SLIDING, FULL) | {"layer_rope_theta": [5e5, 5e5, 0]},
        multimodal={"model_type": "muse_glimmer", "vision_config": MUSE_VISION}
        | {"out_hidden_size": 64, "projector_hidden_size": 16},
    ),
    "gpt-oss-20b": Widths(
        "openai--gpt-oss-20b.json",
        layers(SLIDING, FULL) | {"num_local_experts": 6, "rope_scaling": GPT_OSS_ROPE},
        quant="MXFP4_MOE",
    ),
    "Ministral-3-8B": Widths(
        {"model_type": "ministral3"},
        count(2) | {"rope_parameters": MINISTRAL_ROPE, "max_position_embeddings": 8192},
        count(4),
    ),
}
