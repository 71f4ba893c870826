"""The GGUF form of Gemma 4, Muse Glimmer, Ministral 3 and Granite, as llama.cpp's converter has it.

The names are listed here, since the `gguf` package does not know them all.
"""

import re

import numpy as np
from transformers import AutoConfig

from tests.checkpoints import read_tensors
from tests.gguf_files import vocabulary

_NAMES = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "gate")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    # Gemma 4's
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm_{at}": f"post_ffw_norm_{at}" for at in (1, 2)},
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps",
    "experts.down_proj": "ffn_down_exps",
    # Granite's. A name with braces is cut in two.
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_{}_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    "shared_mlp.input_linear": "ffn_{}_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
}
_PREFIXES = r"(?:model\.|language_model\.)*(?:layers\.(\d+)\.)?"


def converted_by_list(folder):
    """The metadata and the float32 tensors."""
    config = AutoConfig.from_pretrained(folder).get_text_config()
    architecture, convert = _CONVERTERS[config.model_type]
    values = config.to_dict()
    own = {
        "context_length": values["max_position_embeddings"],
        "embedding_length": values["hidden_size"],
        "feed_forward_length": values["intermediate_size"],
        "block_count": values["num_hidden_layers"],
        "attention.head_count": values["num_attention_heads"],
        "attention.head_count_kv": values["num_key_value_heads"],
        "attention.key_length": values.get("head_dim"),
        "attention.layer_norm_rms_epsilon": values["rms_norm_eps"],
        "rope.freq_base": values["rope_parameters"].get("rope_theta"),
    }
    tensors = _renamed(read_tensors(folder))
    if architecture != "gemma4":
        _pair_rows(tensors, own)
    own |= convert(config, tensors)
    metadata = {f"{architecture}.{key}": value for key, value in own.items()}
    return {"general.architecture": architecture, **metadata, **vocabulary(folder)}, tensors


def _renamed(source):
    has_four_norms = any("pre_feedforward" in name for name in source)
    names = _NAMES | ({} if has_four_norms else {"post_attention_layernorm": "ffn_norm"})
    tensors = {}
    for name, stored in source.items():
        if re.search("vision|projector", name):
            continue
        layer, stem = re.fullmatch(rf"{_PREFIXES}(.*?)(?:\.weight)?", name).groups()
        new = (f"blk.{layer}." if layer else "") + names[stem]
        new += "" if new.endswith(".scale") else ".weight"
        values = stored.astype(np.float32)
        if "{}" in new:
            halves = map(np.ascontiguousarray, np.split(values, 2, axis=-2))
            tensors |= dict(zip(map(new.format, ("gate", "up")), halves, strict=True))
        else:
            tensors[new] = values
    return tensors


def _pair_rows(tensors, own):
    for name, values in tensors.items():
        if found := re.search(r"attn_([qk])\.", name):
            heads = own["attention.head_count" + ("_kv" if found[1] == "k" else "")]
            halves = values.reshape(heads, 2, -1, values.shape[1])
            tensors[name] = halves.swapaxes(1, 2).reshape(values.shape)


def _windows(config):
    return {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [k == "sliding_attention" for k in config.layer_types],
        "final_logit_softcapping": config.final_logit_softcapping,
    }


def _gemma4(config, tensors):
    layers = [config.per_layer_config[at] for at in range(config.num_hidden_layers)]
    sliding, full = (config.rope_parameters[f"{k}_attention"] for k in ("sliding", "full"))
    num_pairs = layers[-1].head_dim // 2
    is_rotated = np.arange(num_pairs) < int(num_pairs * full["partial_rotary_factor"])
    tensors["rope_freqs.weight"] = np.where(is_rotated, 1, 1e30).astype(np.float32)
    widths = [len(tensors[f"blk.{at}.ffn_up.weight"]) for at in range(len(layers))]
    return _windows(config) | {
        "feed_forward_length": widths if config.use_double_wide_mlp else widths[0],
        "attention.head_count_kv": [each.num_key_value_heads for each in layers],
        "attention.key_length": layers[-1].head_dim,
        "attention.key_length_swa": layers[0].head_dim,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "rope.freq_base": full["rope_theta"],
        "rope.freq_base_swa": sliding["rope_theta"],
        "expert_count": config.num_experts,
        "expert_used_count": config.top_k_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }


def _muse_glimmer(config, tensors):
    for name, values in tensors.items():
        values += bool(re.fullmatch(r"blk.*norm\.weight", name))
    for layer in range(config.num_hidden_layers):
        for part, factor in (("q", config.qk_scale_factor), ("k", 1)):
            norm = np.full(config.head_dim, factor, np.float32)
            tensors[f"blk.{layer}.attn_{part}_norm.weight"] = norm
    return _windows(config) | {"logit_scale": config.output_multiplier}


def _ministral3(config, tensors):
    rope = config.rope_parameters
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.yarn_log_multiplier": rope["mscale_all_dim"],
        "attention.temperature_scale": rope["llama_4_scaling_beta"],
    }


def _granite(config, tensors):
    return {
        "attention.scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": config.logits_scaling,
        "expert_count": getattr(config, "num_local_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_shared_feed_forward_length": getattr(config, "shared_intermediate_size", None),
    }


_CONVERTERS = {
    "gemma4_text": ("gemma4", _gemma4),
    "muse_glimmer_text": ("muse-glimmer", _muse_glimmer),
    "ministral3": ("mistral3", _ministral3),
    "granite": ("granite", _granite),
    "granitemoeshared": ("granitemoe", _granite),
}
