"""The GGUF form of the hybrid families' tiny checkpoints, as llama.cpp's converter makes it."""

import json
import re

import numpy as np

from tests.checkpoints import read_tensors

ARCHITECTURES = {
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2moe",
    "lfm3": "lfm3",
    "nemotron_h": "nemotron_h_moe",
    "granitemoehybrid": "granitehybrid",
}
_KEYS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps layer_norm_epsilon",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_experts num_local_experts n_routed_experts",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "num_dense_layers",
    "moe_latent_size": "moe_latent_size",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim conv_kernel mamba_d_conv",
    "ssm.state_size": "linear_key_head_dim ssm_state_size mamba_d_state",
    "ssm.group_count": "linear_num_key_heads n_groups mamba_n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_num_heads mamba_n_heads",
}
# Whole names in safetensors, less the model's and the layer's prefix and any `.weight`.
_NAMES = {
    "embed_tokens|embeddings": "token_embd",
    "lm_head": "output",
    "input_layernorm|operator_norm|norm": "attn_norm",
    "post_attention_layernorm|post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "ffn_norm": "ffn_norm",
    r"\w+\.([qkv])_proj": r"attn_\1",
    r"self_attn\.([qk])_(?:layer)?norm": r"attn_\1_norm",
    r"self_attn\.out_proj|\w+\.o_proj": "attn_output",
    r"self_attn\.gate_proj|linear_attn\.in_proj_z": "attn_gate",
    r"conv\.(\w+)": r"shortconv.\1",
    r"linear_attn\.in_proj_qkv": "attn_qkv",
    r"linear_attn\.in_proj_ba": "ssm_ba",
    r"linear_attn\.in_proj_b": "ssm_beta",
    r"linear_attn\.in_proj_a": "ssm_alpha",
    r"\w+\.(in|out)_proj": r"ssm_\1",
    r"\w+\.(conv1d(?:\.bias)?|norm)": r"ssm_\1",
    r"\w+\.A_log": "ssm_a",
    r"\w+\.D": "ssm_d",
    r"\w+\.dt_bias": "ssm_dt.bias",
    r"\w+\.gate|.*\.router\.layer": "ffn_gate_inp",
    r".*(?:expert|correction)_bias": "exp_probs_b.bias",
    r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp",
    r"\w+\.shared_experts?\.(\w+)_proj": r"ffn_\1_shexp",
    r"\w+\.experts\.(\w+)_proj": r"ffn_\1_exps",
    r"\w+\.(gate|up|down)_proj": r"ffn_\1",
    r"mixer\.fc1_latent_proj": "ffn_latent_down",
    r"mixer\.fc2_latent_proj": "ffn_latent_up",
    "fc|eh_proj": "nextn.eh_proj",
    "pre_fc_norm_embedding|enorm": "nextn.enorm",
    "pre_fc_norm_hidden|hnorm": "nextn.hnorm",
    "final_layernorm": "nextn.shared_head_norm",
}


def converted_hybrid(folder, own):
    """`own` has the keys that all architectures have. Returns all the keys, and the tensors."""
    config = json.loads((folder / "config.json").read_text())
    kinds = config.get("layer_types") or config["layers_block_type"]
    source = {name: values.astype(np.float32) for name, values in read_tensors(folder).items()}
    tensors = _renamed(_unfused(source, config), config, len(kinds))
    own = own | {
        key: next((config[each] for each in spellings.split() if each in config), None)
        for key, spellings in _KEYS.items()
    }
    has_head = any(name.startswith("mtp.") for name in source)
    blocks = kinds + ["mtp"] * has_head
    own |= {"block_count": len(blocks), "nextn_predict_layers": int(has_head) or None}
    if inner := [values.shape[1] for name, values in tensors.items() if "ssm_out" in name]:
        own["ssm.inner_size"] = inner[0]
    if config["model_type"].startswith("qwen"):
        own["attention.recurrent_layers"] = [kind == "linear_attention" for kind in blocks]
        share = config["rope_parameters"]["partial_rotary_factor"]
        own["rope.dimension_count"] = int(config["head_dim"] * share)
        return own, _changed_for_qwen(tensors, config)
    attends = [kind in ("full_attention", "sliding_attention", "mtp") for kind in blocks]
    own["attention.head_count_kv"] = [config["num_key_value_heads"] * each for each in attends]
    if config["model_type"] == "nemotron_h":
        widths = {"mlp": config["intermediate_size"]}
        widths |= dict.fromkeys(("moe", "mtp"), config["moe_intermediate_size"])
        own["feed_forward_length"] = [widths.get(kind, 0) for kind in blocks]
        own["expert_count"] = own["expert_count"] if "moe" in kinds else None
    elif config["model_type"] == "lfm2":
        own["feed_forward_length"] = len(tensors["blk.0.ffn_up.weight"])
    elif config["model_type"] == "lfm3":
        num_pairs = config["head_dim"] // 2
        rotates = np.arange(num_pairs) < num_pairs // 2
        tensors["rope_freqs.weight"] = np.where(rotates, 1, 1e30).astype(np.float32)
    elif config["model_type"] == "granitemoehybrid":
        own["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
    return own, _changed_for_mamba2(tensors, own)


def _unfused(source, config):
    """Stacks the experts, and gives each gate and up projection a tensor of its own."""
    tensors = {}
    for name in sorted(source, key=lambda name: (len(name), name)):
        values = source[name]
        for short, part in {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.items():
            name = name.replace(f".{short}.", f".{part}.")
        name = name.replace("block_sparse_moe.input", "mlp.experts.input")
        name = name.replace("block_sparse_moe.output", "mlp.experts.output")
        name = name.replace(
            "shared_mlp", "mlp.shared_expert" if config.get("num_local_experts") else "mlp"
        )
        name = name.replace("output_linear", "down_proj")
        if "input_linear" in name:
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=-2), strict=True):
                tensors[name.replace("input_linear", f"{part}_proj")] = half
        elif "in_proj_qkvz" in name:
            num_key_heads, size = config["linear_num_key_heads"], config["linear_key_head_dim"]
            by_head = values.reshape(num_key_heads, -1, values.shape[1])
            parts = np.split(by_head, [size, 2 * size, by_head.shape[1] // 2 + size], axis=1)
            *qkv, gate = (part.reshape(-1, values.shape[1]) for part in parts)
            tensors[name.replace("qkvz", "qkv")] = np.concatenate(qkv)
            tensors[name.replace("qkvz", "z")] = gate
        elif (stack := re.sub(r"experts\.\d+", "experts", name)) != name:
            tensors[stack] = np.stack([*tensors.get(stack, ()), values])
        else:
            tensors[name] = values
    return tensors


def _renamed(source, config, num_layers):
    model_type, tensors = config["model_type"], {}
    for name, values in source.items():
        *_, layer, stem, ending = re.fullmatch(
            r"(model\.(language_model\.)?|backbone\.|mtp\.)?(?:layers\.(\d+)\.)?(.*?)(\.weight)?",
            name,
        ).groups("")
        in_head = name.startswith("mtp.")
        if stem in ("norm", "norm_f", "embedding_norm") and not layer:
            stem = "token_embd_norm" if model_type.startswith("lfm2") else "output_norm"
            stem = "nextn.shared_head_norm" if in_head else stem
        elif stem == "norm" and in_head and layer == "1":
            stem = "post_attention_norm"
        elif stem == "post_attention_layernorm" and model_type == "granitemoehybrid":
            stem = "ffn_norm"
        else:
            found = next(filter(None, (re.fullmatch(pattern, stem) for pattern in _NAMES)))
            stem = found.expand(_NAMES[found.re.pattern])
        prefix = f"blk.{num_layers if in_head else layer}." if in_head or layer else ""
        values = -np.exp(values) if stem == "ssm_a" else values.squeeze()
        tensors[prefix + stem + ending] = values
    return tensors


def _changed_for_mamba2(tensors, own):
    for name, values in tensors.items():
        if name.endswith(("ssm_a", "ssm_d")):
            tensors[name] = values[:, None]
        elif name.endswith("ssm_norm.weight"):
            tensors[name] = values.reshape(own["ssm.group_count"], -1)
        elif own["ssm.state_size"] and re.search(r"attn_[qk]\.", name):
            halves = values.reshape(-1, 2, own["attention.key_length"] // 2, values.shape[1])
            tensors[name] = halves.swapaxes(1, 2).reshape(values.shape)
    return tensors


def _changed_for_qwen(tensors, config):
    for name, values in tensors.items():
        if name.endswith("norm.weight") and "ssm" not in name:
            values += 1
    if config["model_type"] == "qwen3_next":
        return tensors
    num_key_heads = config["linear_num_key_heads"]
    per_key_head = config["linear_num_value_heads"] // num_key_heads
    for name, values in tensors.items():
        if re.search(r"attn_qkv|attn_gate|ssm_(?!norm)", name):
            rows = values.T if "ssm_out" in name else values
            if re.search("qkv|conv1d", name):
                rows = rows[2 * num_key_heads * config["linear_key_head_dim"] :]
            by_key_head = rows.reshape(num_key_heads, per_key_head, -1)
            rows[:] = by_key_head.swapaxes(0, 1).reshape(rows.shape).copy()
    return tensors


def with_stacked_projections(tensors):
    """Newer files of the dense Qwen3.5 have two tensors where the others have four."""
    tensors = dict(tensors)
    pairs = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for block in [name.removesuffix("ssm_a") for name in tensors if name.endswith("ssm_a")]:
        for whole, parts in pairs.items():
            halves = [tensors.pop(f"{block}{part}.weight") for part in parts]
            tensors[f"{block}{whole}.weight"] = np.concatenate(halves)
    return tensors
