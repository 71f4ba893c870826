"""Granite 4: Mamba2 or attention, then an MLP with or without experts, and four multipliers."""

import math
from typing import Any

from ebbtide.models.config import MAX_HEAD_SIZE, MAX_HEADS, Config, Family
from ebbtide.models.decoder import DecoderSpec, FeedForward, Mixer
from ebbtide.models.families import granite, granite_moe, llama, mixtral
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.recurrent import Mamba2Spec
from ebbtide.ops.recurrent import StateShape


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
    width = config.width("shared_intermediate_size", 1024)
    if config.get("num_local_experts") == 0:
        return granite_moe.shared_mlp(config, width, gguf_suffix="")
    return granite_moe.experts(config, width)


def read(config: Config) -> DecoderSpec:
    config.require("normalization_function", "rmsnorm")
    attention = granite.attention(config, usual_positions="nope")
    mixers: dict[str, Mixer] = {"full_attention": attention, "linear_attention": _mamba2(config)}
    kinds = config.layer_types(mixers, ["linear_attention"] * config.num_layers)
    return granite.decoder(config, [mixers[kind] for kind in kinds], _feed_forward(config))


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    kv_heads = keys.by_layer("attention.head_count_kv")
    width = keys.count("feed_forward_length")
    own = {
        "layer_types": ["full_attention" if count else "linear_attention" for count in kv_heads],
        "shared_intermediate_size": keys.get("expert_shared_feed_forward_length") or width,
        "num_local_experts": keys.get("expert_count", 0),
        "num_experts_per_tok": keys.get("expert_used_count", 0),
        "mamba_expand": keys.count("ssm.inner_size") / keys.count("embedding_length"),
        "mamba_n_heads": keys.count("ssm.time_step_rank"),
        "mamba_n_groups": keys.count("ssm.group_count"),
        "mamba_d_state": keys.count("ssm.state_size"),
        "mamba_d_conv": keys.count("ssm.conv_kernel"),
        "mamba_conv_bias": keys.any_layer_has("ssm_conv1d.bias"),
    }
    return granite.gguf_config(keys) | own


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
