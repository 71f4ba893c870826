"""Tiny random checkpoints of every family, built and saved by transformers.

Their tokenizer is that of `checkpoints.py`. The weights are large enough that a wrong norm, bias,
cap or window moves the logits.
"""

import copy
from itertools import cycle, islice
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from tests.checkpoints import END_TOKEN, TOKENIZER_SIZE, write_tokenizer

WINDOW = 37
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 14, "sliding_window": WINDOW}
_GEMMA3 = _GEMMA | {
    "num_hidden_layers": 3,
    "sliding_window_pattern": 2,
    "rope_theta": 5000.0,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
}
_QWEN3_5 = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
LFM3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 5000.0},
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
    },
}
GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "beta_fast": 4.0,
    "factor": 16.0,
    "truncate": False,
    "original_max_position_embeddings": 64,
}
_NEMOTRON = {"head_dim": 24, "chunk_size": 32, "n_routed_experts": 6, "routed_scaling_factor": 1.7}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.18,
    "logits_scaling": 1.3,
}
_GRANITE = _QWEN3_5 | _MULTIPLIERS | {"head_dim": 16, "mamba_chunk_size": 32}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "rope_parameters": LFM3_ROPE,
    "final_logit_softcapping": 6.0,
}
MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 64.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
DEEPSEEK_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0}
DEEPSEEK_YARN |= {"original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
_DEEPSEEK = {"first_k_dense_replace": 1, "n_group": 3, "topk_group": 2}
_DEEPSEEK |= {"routed_scaling_factor": 1.4, "rope_parameters": DEEPSEEK_YARN}
_LATENT_KEYS = ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
# A model type, and what its config has besides the sizes.
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5 | _QWEN_EXPERTS),
    "qwen3_next": ("qwen3_next", _QWEN3_5 | _QWEN_EXPERTS | {"mlp_only_layers": [1]}),
    "lfm2": (
        "lfm2",
        _LFM2
        | {"layer_types": ["full_attention", "conv", "conv"]}
        | {"block_multiple_of": 64, "block_ffn_dim_multiplier": 1.3},
    ),
    "lfm2_moe": (
        "lfm2_moe",
        _LFM2 | {"num_experts": 6, "num_experts_per_tok": 2, "num_dense_layers": 1},
    ),
    "lfm3": (
        "lfm3",
        {"num_hidden_layers": 3, "layer_types": ["conv", "sliding_attention", "full_attention"]}
        | {"head_dim": 32, "sliding_window": WINDOW, "rope_parameters": LFM3_ROPE},
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            "layers_block_type": [
                "linear_attention",
                "mlp",
                "full_attention",
                "linear_attention",
                "moe",
            ]
        }
        | _NEMOTRON
        | {"num_hidden_layers": 5, "moe_latent_size": 64},
    ),
    "granite_hybrid": ("granitemoehybrid", _GRANITE | _EXPERTS),
}
FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "mixtral": ("mixtral", {"sliding_window": WINDOW, **_EXPERTS}),
    "qwen2": ("qwen2", _QWEN_WINDOW),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_moe": (
        "qwen3_moe",
        {"head_dim": 32, "num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True}
        | {"num_experts": 6, "num_experts_per_tok": 3},
    ),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 6.0}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3_multimodal": ("gemma3", _GEMMA3),
    "phi3": (
        "phi3",
        {"sliding_window": WINDOW, "partial_rotary_factor": 0.75, "rope_scaling": _LONGROPE}
        | {"original_max_position_embeddings": 256},
    ),
    "smollm3": (
        "smollm3",
        {"num_hidden_layers": 3, "no_rope_layer_interval": 2, "rope_theta": 1e4},
    ),
    "gemma4_e": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4_moe": (
        "gemma4",
        _GEMMA4
        | {"layer_types": [_SLIDING, _FULL], "attention_k_eq_v": True}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3},
    ),
    "muse_glimmer": (
        "muse_glimmer",
        {"head_dim": 32, "num_hidden_layers": 3, "sliding_window": WINDOW}
        | {"qk_scale_factor": 1.6, "output_multiplier": 0.8, "final_logit_softcapping": 6.0},
    ),
    "mistral3": ("mistral3", {"head_dim": 32, "rope_parameters": MINISTRAL3_ROPE}),
    "granite": ("granite", _MULTIPLIERS),
    "granite_moe": ("granitemoeshared", _MULTIPLIERS | _EXPERTS),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK),
    "glm4_moe_lite": ("glm4_moe_lite", {"n_shared_experts": 2}),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 32, "sliding_window": WINDOW, "swiglu_limit": 1.5, **_EXPERTS}
        | {"rope_parameters": GPT_OSS_ROPE},
    ),
    "opt": ("opt", {}),
    "opt_350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 64}),
    "gpt2": ("gpt2", {}),
    **HYBRIDS,
}
# By the number of heads: hidden size, KV heads, the MLP's width, and an expert's in Qwen3-MoE.
_SIZES = {7: (112, 1, 150, 44), 8: (128, 4, 256, 128)}
# Likewise, of a recurrent layer: value heads and their size, then key heads (groups) and theirs.
_STATE_SIZES = {7: (6, 12, 3, 20), 8: (8, 32, 4, 32)}
_GATED_DELTA_NET_KEYS = ("linear_num_value_heads", "linear_value_head_dim")
_GATED_DELTA_NET_KEYS += ("linear_num_key_heads", "linear_key_head_dim")
_MAMBA2_KEYS = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size")
# The other implementations do not cap the scores, and take no experts of odd sizes.
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
_VISION = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "image_size", "patch_size"), 4),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 1),
}
_VISION_HEADS = {"num_key_value_heads": 1, "head_dim": 4, "position_embedding_size": 4}
# By model type, what a multimodal config has beside its text model's.
_MULTIMODAL = {
    "gemma3": {"vision_config": _VISION, "mm_tokens_per_image": 1},
    "gemma4": {"vision_config": _VISION | _VISION_HEADS},
    "mistral3": {"vision_config": _VISION | {"head_dim": 4}, "tie_word_embeddings": False},
    "muse_glimmer": {"vision_config": _VISION, "out_hidden_size": 16, "projector_hidden_size": 4},
}


def family_config(family, num_heads=7, **changes):
    """7 heads come with odd sizes. With 8, every size divides by 4 and every width by 64."""
    model_type, particular = FAMILIES[family]
    model_type = changes.pop("model_type", model_type)
    hidden, num_kv_heads, inner, expert_inner = _SIZES[num_heads]
    values = {
        "vocab_size": TOKENIZER_SIZE,
        "hidden_size": hidden,
        "num_hidden_layers": 2,
        "num_attention_heads": num_heads,
        "max_position_embeddings": 1024,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": END_TOKEN,
    }
    if model_type in ("opt", "gpt2"):
        values["ffn_dim" if model_type == "opt" else "n_inner"] = inner
    else:
        values |= {"intermediate_size": inner, "num_key_value_heads": num_kv_heads}
    if family in ("qwen3_moe", "qwen3_5_moe", "qwen3_next", "lfm2_moe", "nemotron_h"):
        values["moe_intermediate_size"] = expert_inner
    if family.startswith("gemma4"):
        values |= _gemma4_sizes(family, num_heads)
    if family == "granite_moe":
        values["shared_intermediate_size"] = expert_inner
    if family in ("deepseek_v3", "glm4_moe_lite"):
        values |= _latent_sizes(num_heads)
    if family in HYBRIDS:
        values |= {"max_position_embeddings": 2048, **_hybrid_sizes(family, num_heads)}
    values = copy.deepcopy(values | particular | changes)  # transformers edits what it is given
    for key in {"layer_types", "layers_block_type"}.intersection(values).difference(changes):
        values[key] = list(islice(cycle(values[key]), values["num_hidden_layers"]))
    if model_type in _MULTIMODAL:
        text = values | ({"model_type": "ministral3"} if model_type == "mistral3" else {})
        values = {"text_config": text, **copy.deepcopy(_MULTIMODAL[model_type])}
    return AutoConfig.for_model(model_type, **values)


def _gemma4_sizes(family, num_heads):
    is_odd = num_heads == 7
    if family == "gemma4_e":
        width = 12 if is_odd else 32
        return {"hidden_size_per_layer_input": width, "vocab_size_per_layer_input": TOKENIZER_SIZE}
    return {
        "hidden_size_per_layer_input": 0,
        "num_key_value_heads": 7 if is_odd else 4,
        "num_global_key_value_heads": 1 if is_odd else 2,
        "moe_intermediate_size": _SIZES[num_heads][3],
    }


def _auto_class(config):
    has_images = config.model_type in _MULTIMODAL
    return AutoModelForImageTextToText if has_images else AutoModelForCausalLM


def _latent_sizes(num_heads):
    sizes = (70, 28, 14, 10, 18) if num_heads == 7 else (64, 64, 32, 16, 32)
    return dict(zip(_LATENT_KEYS, sizes, strict=True)) | {
        "num_key_value_heads": num_heads,
        "moe_intermediate_size": _SIZES[num_heads][3],
        "n_routed_experts": 6,
        "num_experts_per_tok": 3,
    }


def _hybrid_sizes(family, num_heads):
    state = _STATE_SIZES[num_heads]
    shared = 70 if num_heads == 7 else 256  # the width of the expert that every token takes
    gated_delta_net = dict(zip(_GATED_DELTA_NET_KEYS, state, strict=True))
    if family in ("qwen3_5_moe", "qwen3_next"):
        return gated_delta_net | {"shared_expert_intermediate_size": shared}
    if family == "nemotron_h":
        mamba2 = dict(zip(_MAMBA2_KEYS, state, strict=True))
        return mamba2 | {"moe_shared_expert_intermediate_size": shared}
    if family == "granite_hybrid":
        mamba2 = {"mamba_n_heads": num_heads, "mamba_d_state": state[3]}
        return mamba2 | {"shared_intermediate_size": shared}
    return gated_delta_net if family == "qwen3_5" else {}


def reference_model(family, num_heads=7, seed=0, **changes):
    """In fp32, with values that bf16 holds exactly. `changes` go into the config."""
    config = family_config(family, num_heads, **changes)
    return randomized(_auto_class(config).from_config(config, **EAGER), seed)


def weights_of(model):
    """Its parameters, and the routers' biases and layers' scalars, which are buffers."""
    buffers = dict(model.named_buffers())
    kept = {name: each for name, each in buffers.items() if name.endswith(("_bias", "_scalar"))}
    return dict(model.named_parameters()) | kept


def randomized(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in weights_of(model).items():
        owner = model.get_submodule(name.rpartition(".")[0])
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("dt_bias"):
            # Some heads remember a token or two, and others hundreds.
            values = torch.linspace(-6, 1, len(noise))[noise.argsort()]
        elif name.endswith(("A_log", ".D")):
            values = noise
        elif name.endswith("sinks"):
            values = 2 * noise + 5  # beside the sum over some dozens of scores
        elif name.endswith("_bias") and "proj" not in name:
            values = noise * 0.15  # beside sigmoids
        elif name.endswith("bias"):
            # Without RoPE, as in OPT, a query's bias has less effect.
            values = noise * (2 if "decoder" in name and "q_proj" in name else 0.5)
        elif name.endswith("layer_scalar"):
            values = 0.5 + noise.sigmoid() / 4
        elif name.endswith("k_norm.weight") and model.config.model_type.startswith("gemma4"):
            values = (1 + (noise / 3).clamp(-0.6, 0.6)) / 4  # the scores have no other scale
        elif parameter.ndim == 1:
            values = neutral_norm_weight(model, name) + (noise / 3).clamp(-0.6, 0.6)
        else:
            is_transposed = isinstance(owner, Conv1D) or getattr(owner, "is_transposed", False)
            inputs = parameter.shape[-2 if is_transposed else -1]
            values = noise * _gain(name) / inputs**0.5
        parameter.data.copy_(values.bfloat16())
    return model.eval()


def neutral_norm_weight(model, name):
    adds_one = model.config.model_type.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next"))
    adds_one |= model.config.model_type == "muse_glimmer" and "layernorm" in name
    return 0.0 if adds_one and "linear_attn" not in name else 1.0


def _gain(name):
    """Logits near a deviation of 2, and attention sharp enough to show errors of position."""
    if any(part in name for part in ("embed_tokens", "embeddings", "wte", "lm_head")):
        return 2.0
    if any(part in name for part in ("embed_positions", "wpe")):
        return 4.0
    return 1.3 if any(part in name for part in ("q_proj", "k_proj", "qkv", "c_attn")) else 1.0


def save_model(model, folder, **options) -> Path:
    """`save_original_format=False` writes the names that transformers 5 uses in memory."""
    copy.deepcopy(model).to(torch.bfloat16).save_pretrained(folder, **options)
    write_tokenizer(Path(folder))
    return Path(folder)


def save_family(folder, family, num_heads=7, seed=0, **changes) -> Path:
    return save_model(reference_model(family, num_heads, seed, **changes), folder)


def load_reference(folder):
    auto_class = _auto_class(AutoConfig.from_pretrained(folder))
    return auto_class.from_pretrained(folder, dtype=torch.float32, **EAGER)
