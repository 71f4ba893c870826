"""DeepSeek-V3: latent attention, and after its first layers experts that are chosen by groups."""

import math
from dataclasses import replace
from typing import Any

from ebbtide.models.config import MAX_EXPERTS, MAX_HEAD_SIZE, MAX_LAYERS, Config, Family, Keys
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import llama, mixtral
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.feed_forward import MlpSpec, MoeSpec
from ebbtide.models.layers.latent_attention import LatentMixerSpec
from ebbtide.models.tensors import Name
from ebbtide.types.cache import LatentAttentionSpec

# Of a GGUF file that has a layer's kv_b both whole and in its two parts.
_SPLIT_UP_PROJECTIONS = r"blk\.\d+\.attn_[kv]_b\.weight"


def _attention(config: Config) -> LatentMixerSpec:
    key_size = config.integer("qk_nope_head_dim", 1, MAX_HEAD_SIZE)
    latent_size = config.integer("kv_lora_rank", 1, MAX_HEAD_SIZE)
    assert config.rope is not None
    return LatentMixerSpec(
        num_heads=config.num_heads,
        cache=LatentAttentionSpec(
            1, 1, latent_size, config.head_size, dtype=config.cache_spec().dtype
        ),
        query_rank=config.width("q_lora_rank") if config.has("q_lora_rank") else None,
        key_size=key_size,
        value_size=config.integer("v_head_dim", 1, MAX_HEAD_SIZE),
        scale=(key_size + config.head_size) ** -0.5 * _yarn_gain(config) ** 2,
        rope=config.rope,
        interleaved=config.boolean("rope_interleave", False),
        has_bias=config.boolean("attention_bias", False),
    )


def _yarn_gain(config: Config) -> float:
    """Of all the elements of queries and keys, and not only of those with RoPE."""
    scaling = config.rope_parameters
    growth = 0.1 * math.log(max(scaling.number("factor", 0, 1e6, 1), 1))
    return 1 + growth * scaling.number("mscale_all_dim", 0, 1e6, 0)


def _moe(config: Config, num_layers: int, usual_count: int) -> MoeSpec:
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    config.require("moe_layer_freq", 1)
    width = config.width("moe_intermediate_size")
    moe = mixtral.moe(config, num_layers, usual_count, width, key="n_routed_experts")
    gate, up, down = (
        Name(f"mlp.shared_experts.{part}_proj", f"ffn_{part}_shexp")
        for part in ("gate", "up", "down")
    )
    shared_width = width * config.integer("n_shared_experts", 0, MAX_EXPERTS, 0)
    return replace(
        moe,
        renormalize=config.boolean("norm_topk_prob", False),
        sigmoid=mixtral.grouped_routing(config, moe, "mlp"),
        shared=MlpSpec((gate, up), down, shared_width, moe.activation) if shared_width else None,
    )


def first_dense(config: Config) -> list[str]:
    num_dense = config.integer("first_k_dense_replace", 0, MAX_LAYERS)
    return ["dense" if index < num_dense else "sparse" for index in range(config.num_layers)]


def decoder(config: Config, mlp_types: list[str], usual_experts: int) -> DecoderSpec:
    mlp, moe = llama.mlp(config), _moe(config, mlp_types.count("sparse"), usual_experts)
    mixers = [_attention(config)] * config.num_layers
    spec = llama.decoder(config, mixers, [mlp if each == "dense" else moe for each in mlp_types])
    # A checkpoint's MTP layers follow the others. transformers takes either key.
    num_mtp = config.integer("num_mtp_layers", 0, MAX_LAYERS, 1)
    num_mtp = config.integer("num_nextn_predict_layers", 0, MAX_LAYERS, num_mtp)
    numbers = range(config.num_layers, config.num_layers + num_mtp)
    unused = [_SPLIT_UP_PROJECTIONS, *(rf"(model\.layers|blk)\.{each}\..*" for each in numbers)]
    return replace(spec, names=spec.names._replace(passed_over="|".join(unused)))


def read(config: Config) -> DecoderSpec:
    return decoder(config, first_dense(config), usual_experts=256)


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    """GLM-4.7-Flash goes by this name too, and so do DeepSeek-V2 and Mistral Large 3."""
    # The first files of GLM-4.7-Flash do not say how they route. Only sigmoids have this bias.
    keys.require_sigmoid_routing(is_usual=keys.any_layer_has("exp_probs_b.bias"))
    if keys.get("attention.temperature_scale"):
        raise keys.wrong("attention.temperature_scale", "0 in this architecture")
    rope_size = keys.count("rope.dimension_count")
    # Files with a whole kv_b have a head's sizes under the plain keys.
    suffix = "_mla" if keys.get("attention.key_length_mla") else ""
    num_experts = keys.count("expert_count")
    # Files from before llama.cpp routed by groups do not have DeepSeek-V3's.
    groups = (8, 4) if (num_experts, keys.count("block_count")) == (256, 61) else (1, 1)
    config = {
        "hidden_size": keys.count("embedding_length"),
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": keys.count("block_count") - keys.num_mtp_layers(),
        "num_nextn_predict_layers": keys.num_mtp_layers(),
        "num_attention_heads": keys.count("attention.head_count"),
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": keys.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_size,
        "qk_nope_head_dim": keys.count(f"attention.key_length{suffix}") - rope_size,
        "v_head_dim": keys.count(f"attention.value_length{suffix}"),
        "attention_bias": keys.has_tensor("blk.0.attn_output.bias"),
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "n_routed_experts": num_experts,
        "num_experts_per_tok": keys.count("expert_used_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "n_shared_experts": keys.get("expert_shared_count", 0),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1) or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "n_group": keys.get("expert_group_count") or groups[0],
        "topk_group": keys.get("expert_group_used_count") or groups[1],
        **keys.rope_config(),
        "partial_rotary_factor": None,
    }
    gain = 10 * keys.number("rope.scaling.yarn_log_multiplier", 0)
    if gain and "rope_scaling" in config:  # the converter keeps one of the two, which are equal
        config["rope_scaling"] |= {"mscale": gain, "mscale_all_dim": gain}
    return config


DEFAULTS = {
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
    "norm_topk_prob": True,
    "rope_interleave": True,
}
FAMILY = Family(
    read,
    context=4096,
    defaults=DEFAULTS,
    keys=Keys(head_size="qk_rope_head_dim"),
    # transformers saves the two sizes that it derives.
    harmless_keys=(
        *("head_dim", "qk_head_dim", "aux_loss_alpha", "seq_aux", "ep_size", "auto_map"),
        *mixtral.ROUTER_TRAINING_KEYS,
    ),
    read_gguf=read_gguf,
)
