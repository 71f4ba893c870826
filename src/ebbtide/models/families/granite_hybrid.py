"""Granite 4: Mamba2 or attention, then an MLP with or without experts, and four multipliers."""

import math
from dataclasses import replace
from typing import Any

from ebbtide.models.config import MAX_HEAD_SIZE, MAX_HEADS, Config, Family
from ebbtide.models.decoder import DecoderSpec, FeedForward, Mixer
from ebbtide.models.families import llama, mixtral
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.feed_forward import ExpertNames, MlpSpec
from ebbtide.models.layers.recurrent import Mamba2Spec
from ebbtide.models.tensors import Name
from ebbtide.ops.recurrent import StateShape

_BLOCK = "block_sparse_moe"
_PUBLISHED_EXPERTS = ExpertNames(
    tuple(
        Name(f"{_BLOCK}.input_linear.weight", f"ffn_{part}_exps.weight") for part in ("gate", "up")
    ),
    Name(f"{_BLOCK}.output_linear.weight", "ffn_down_exps.weight"),
)
_SPELLINGS = [
    (Name(f"{_BLOCK}.router.layer", "ffn_gate_inp"), _PUBLISHED_EXPERTS),
    *mixtral.spellings(_BLOCK, router="router"),
]


def step_limits(config: Config, key: str = "time_step_limit") -> tuple[float, float]:
    """Of Mamba2's step. JSON has no infinity, so transformers writes an object for it."""
    match config.get(key, (0, math.inf)):
        case [int() | float() as low, {"__float__": "Infinity"}] if 0 <= low <= 1e6:
            return float(low), math.inf
        case [int() | float() as low, int() | float() as high] if 0 <= low <= min(high, 1e6):
            return float(low), float(high) if high < 1e30 else math.inf
    raise config.wrong(key, "a least and a greatest step, such as [0.0, Infinity]")


def _mamba2(config: Config) -> Mamba2Spec:
    width = config.hidden_size * config.integer("mamba_expand", 1, 16, 2)
    num_heads = config.integer("mamba_n_heads", 1, MAX_HEADS, 128)
    head_size, spare = divmod(width, num_heads)
    if spare or head_size > MAX_HEAD_SIZE:
        expected = f"a number that cuts {width:,} channels into heads of {MAX_HEAD_SIZE:,} at most"
        raise config.wrong("mamba_n_heads", expected)
    config.require("mamba_d_head", head_size, "auto")
    config.require("hidden_act", "silu", "swish")
    shape = StateShape(
        conv_size=config.conv_size("mamba_d_conv", 4),
        value_size=head_size,
        num_heads=num_heads,
        key_size=config.integer("mamba_d_state", 1, MAX_HEAD_SIZE, 256),
        num_key_heads=config.divisor("mamba_n_groups", num_heads, "Mamba2 heads", 1),
    )
    return Mamba2Spec(
        shape,
        module="mamba",
        epsilon=llama.norm(config, llama.INPUT_NORM).epsilon,
        step_limits=step_limits(config),
        conv_bias=config.boolean("mamba_conv_bias", True),
        projection_bias=config.boolean("mamba_proj_bias", False),
    )


def _feed_forward(config: Config) -> FeedForward:
    has_experts = config.get("num_local_experts") != 0
    suffix = "_shexp" if has_experts else ""
    mlp = MlpSpec(
        tuple(Name("shared_mlp.input_linear", f"ffn_{part}{suffix}") for part in ("gate", "up")),
        Name("shared_mlp.output_linear", f"ffn_down{suffix}"),
        config.width("shared_intermediate_size", 1024),
        config.activation(),
    )
    if not has_experts:
        return mlp
    moe = mixtral.moe(config, config.num_layers, 8, config.width("intermediate_size"))
    return replace(moe, spellings=_SPELLINGS, shared=mlp)


def read(config: Config) -> DecoderSpec:
    config.require("normalization_function", "rmsnorm")
    config.require("position_embedding_type", "nope", "rope")
    attention = replace(
        llama.attention(config, has_bias=config.boolean("attention_bias", False)),
        scale=config.factor("attention_multiplier"),
        rope=config.rope if config.get("position_embedding_type") == "rope" else None,
    )
    mixers: dict[str, Mixer] = {"full_attention": attention, "linear_attention": _mamba2(config)}
    kinds = config.layer_types(mixers, ["linear_attention"] * config.num_layers)
    feed_forwards = [_feed_forward(config)] * config.num_layers
    spec = llama.decoder(config, [mixers[kind] for kind in kinds], feed_forwards)
    return replace(
        spec,
        embedding_scale=config.factor("embedding_multiplier"),
        block_scale=config.factor("residual_multiplier"),
        logit_scale=1 / config.factor("logits_scaling"),
    )


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    kv_heads = keys.by_layer("attention.head_count_kv")
    width = keys.count("feed_forward_length")
    own = {
        "layer_types": ["full_attention" if count else "linear_attention" for count in kv_heads],
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else "nope",
        "intermediate_size": width,
        "shared_intermediate_size": keys.get("expert_shared_feed_forward_length") or width,
        "num_local_experts": keys.get("expert_count", 0),
        "num_experts_per_tok": keys.get("expert_used_count", 0),
        "attention_multiplier": keys.number("attention.scale", 0) or keys.head_size() ** -0.5,
        "embedding_multiplier": keys.number("embedding_scale", 1) or 1,
        "residual_multiplier": keys.number("residual_scale", 1) or 1,
        "logits_scaling": keys.number("logit_scale", 1) or 1,
        "mamba_expand": keys.count("ssm.inner_size") / keys.count("embedding_length"),
        "mamba_n_heads": keys.count("ssm.time_step_rank"),
        "mamba_n_groups": keys.count("ssm.group_count"),
        "mamba_d_state": keys.count("ssm.state_size"),
        "mamba_d_conv": keys.count("ssm.conv_kernel"),
        "mamba_conv_bias": keys.any_layer_has("ssm_conv1d.bias"),
        "attention_bias": keys.any_layer_has("attn_output.bias"),
    }
    return keys.hybrid_config() | keys.rope_config() | own


FAMILY = Family(
    read,
    context=2048,
    defaults={"num_experts_per_tok": 2},
    harmless_keys=(
        *(*mixtral.ROUTER_TRAINING_KEYS, "init_method", "mamba_chunk_size"),
        *("intermediate_size", "num_experts_per_tok"),  # in a model with no experts
    ),
    read_gguf=read_gguf,
    restore_gguf=llama.restore_gguf,
)
