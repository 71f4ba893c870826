"""The text model of Qwen3.5 to 3.8: Gated DeltaNet in most layers, gated attention in others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ebbtide.models.config import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, Config, Family
from ebbtide.models.decoder import DecoderSpec, FeedForward, LayerSpec, Mixer, MtpSpec
from ebbtide.models.families import llama
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.norms import BlockNorms, NormSpec
from ebbtide.models.layers.recurrent import GatedDeltaNetSpec
from ebbtide.models.tensors import Name
from ebbtide.ops.recurrent import StateShape
from ebbtide.weights.gguf.tensors import GgufTensor

NORM_OFFSET = 1.0  # in every norm but that of the Gated DeltaNet
NAMES = llama.NAMES._replace(
    prefixes=("model.", "", "model.language_model.", "language_model."),
    passed_over=r"(model\.)?visual\..*",
)
DEFAULTS = {"head_dim": 256, "num_key_value_heads": 4, "partial_rotary_factor": 0.25}
HARMLESS_KEYS = (
    *("vision_config", "image_token_id", "video_token_id", "language_model_only"),
    *("vision_start_token_id", "vision_end_token_id"),
    *("mlp_only_layers", "mamba_ssm_dtype"),  # the state is always float32
)


def gated_delta_net(config: Config, interleaved: bool) -> GatedDeltaNetSpec:
    for key in ("hidden_act", "output_gate_type"):
        config.require(key, "silu", "swish")
    num_heads = config.integer("linear_num_value_heads", 1, MAX_HEADS, 32)
    shape = StateShape(
        conv_size=config.conv_size("linear_conv_kernel_dim", 4),
        value_size=config.integer("linear_value_head_dim", 1, MAX_HEAD_SIZE, 128),
        num_heads=num_heads,
        key_size=config.integer("linear_key_head_dim", 1, MAX_HEAD_SIZE, 128),
        num_key_heads=config.divisor("linear_num_key_heads", num_heads, "value heads", 16),
    )
    return GatedDeltaNetSpec(shape, llama.norm(config, llama.INPUT_NORM).epsilon, interleaved)


def decoder(
    config: Config,
    feed_forwards: Sequence[FeedForward],
    mtp_feed_forward: FeedForward,
    interleaved: bool = False,
) -> DecoderSpec:
    def norm(name: Name) -> NormSpec:
        return llama.norm(config, name, NORM_OFFSET)

    config.require("attn_output_gate", True)
    attention = replace(
        llama.attention(config, has_bias=config.boolean("attention_bias", False)),
        qk_norms=llama.qk_norms(config, NORM_OFFSET),
        gates_in_queries=True,
    )
    mixers: dict[str, Mixer] = {
        "full_attention": attention,
        "linear_attention": gated_delta_net(config, interleaved),
    }
    interval = config.integer("full_attention_interval", 1, MAX_LAYERS, 4)
    usual = [_layer_type((index + 1) % interval > 0) for index in range(config.num_layers)]
    first = BlockNorms(norm(llama.INPUT_NORM))
    second = BlockNorms(norm(Name("post_attention_layernorm", "post_attention_norm")))
    layers = [
        LayerSpec(mixers[kind], feed_forward, first, second)
        for kind, feed_forward in zip(config.layer_types(mixers, usual), feed_forwards, strict=True)
    ]
    config.require("mtp_use_dedicated_embeddings", False)
    mtp = MtpSpec(
        embedding_norm=norm(Name("pre_fc_norm_embedding", "nextn.enorm")),
        hidden_norm=norm(Name("pre_fc_norm_hidden", "nextn.hnorm")),
        projection=Name("fc", "nextn.eh_proj"),
        layers=[LayerSpec(attention, mtp_feed_forward, first, second)],
        final_norm=norm(Name("norm", "nextn.shared_head_norm")),
        num_in_config=config.integer("mtp_num_hidden_layers", 0, MAX_LAYERS, 0),
    )
    return replace(config.decoder(NAMES, layers, after_layers=[norm(llama.FINAL_NORM)]), mtp=mtp)


def read(config: Config) -> DecoderSpec:
    mlp = llama.mlp(config)
    return decoder(config, [mlp] * config.num_layers, mlp)


def gguf_config(keys: GgufKeys) -> dict[str, Any]:
    """All but the keys of the feed-forward blocks."""
    num_heads = keys.count("ssm.time_step_rank")
    config: dict[str, Any] = {
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "partial_rotary_factor": 1.0,
        "full_attention_interval": keys.count("full_attention_interval", 4),
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // num_heads,
        "linear_num_value_heads": num_heads,
        "mtp_num_hidden_layers": keys.num_mtp_layers(),
    }
    if keys.get(key := "attention.recurrent_layers") is not None:
        config["layer_types"] = [_layer_type(each > 0) for each in keys.by_layer(key)]
    return config | keys.hybrid_config() | keys.rope_config()


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    return gguf_config(keys) | {"intermediate_size": keys.count("feed_forward_length")}


def restore_gguf(keys: GgufKeys, tensor: GgufTensor) -> GgufTensor:
    """The order of the value heads is restored by `GatedDeltaNetSpec`."""
    name = tensor.name
    has_offset = name.endswith("norm.weight") and not name.endswith("ssm_norm.weight")
    return replace(tensor, added=NORM_OFFSET) if has_offset else tensor


def _layer_type(is_recurrent: bool) -> str:
    return "linear_attention" if is_recurrent else "full_attention"


FAMILY = Family(
    read,
    context=32_768,
    defaults=DEFAULTS,
    harmless_keys=HARMLESS_KEYS,
    partial_rotary=True,
    read_gguf=read_gguf,
    restore_gguf=restore_gguf,
)
