"""LFM2 and 2.5: gated short convolutions in most layers, and Qwen3's attention in the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ebbtide.models.config import MAX_WIDTH, Config, Family
from ebbtide.models.decoder import DecoderSpec, FeedForward, LayerSpec, Mixer
from ebbtide.models.families import llama
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.feed_forward import MlpSpec
from ebbtide.models.layers.norms import BlockNorms, NormSpec
from ebbtide.models.layers.recurrent import ShortConvSpec
from ebbtide.models.tensors import Name
from ebbtide.ops.recurrent import StateShape
from ebbtide.types.sizes import round_up

MIXER_NORM = Name("operator_norm", "attn_norm")
FEED_FORWARD_NORM = Name("ffn_norm", "ffn_norm")
DEFAULTS = {"num_key_value_heads": 8, "tie_word_embeddings": True, "conv_L_cache": 3}
# The first configs repeat their sizes under these names, or say how the weights began.
HARMLESS_KEYS = (
    *("block_dim", "block_norm_eps", "block_use_swiglu", "conv_dim", "conv_dim_out", "num_heads"),
    *("block_mlp_init_scale", "block_out_init_scale", "block_use_xavier_init"),
    *("conv_use_xavier_init", "use_pos_enc"),
)


def norm(config: Config, name: Name) -> NormSpec:
    under_llamas_key = config.number("rms_norm_eps", 0, 1, default=1e-5)
    return NormSpec(name, config.number("norm_eps", 0, 1, under_llamas_key))


def short_conv(config: Config) -> ShortConvSpec:
    shape = StateShape(config.conv_size("conv_L_cache"), config.hidden_size)
    return ShortConvSpec(shape, config.boolean("conv_bias", False))


def mlp(width: int) -> MlpSpec:
    up = Name("feed_forward.w1", "ffn_gate"), Name("feed_forward.w3", "ffn_up")
    return MlpSpec(up, Name("feed_forward.w2", "ffn_down"), width, "silu")


def decoder(config: Config, feed_forwards: Sequence[FeedForward]) -> DecoderSpec:
    query, key = (Name(f"self_attn.{part}_layernorm", f"attn_{part}_norm") for part in "qk")
    attention = replace(
        llama.attention(config),
        output=Name("self_attn.out_proj", "attn_output"),
        qk_norms=(norm(config, query), norm(config, key)),
    )
    mixers: dict[str, Mixer] = {"full_attention": attention, "conv": short_conv(config)}
    indices = range(config.num_layers)
    with_attention = config.layer_numbers("full_attn_idxs", indices)
    usual = ["full_attention" if index in with_attention else "conv" for index in indices]
    first, second = (BlockNorms(norm(config, name)) for name in (MIXER_NORM, FEED_FORWARD_NORM))
    layers = [
        LayerSpec(mixers[kind], feed_forward, first, second)
        for kind, feed_forward in zip(config.layer_types(mixers, usual), feed_forwards, strict=True)
    ]
    final_norm = norm(config, Name("embedding_norm", "token_embd_norm"))
    spec = config.decoder(llama.NAMES, layers, after_layers=[final_norm])
    return replace(spec, tied_embeddings=config.boolean("tie_embedding", spec.tied_embeddings))


def read(config: Config) -> DecoderSpec:
    return decoder(config, [mlp(_mlp_width(config))] * config.num_layers)


def _mlp_width(config: Config) -> int:
    """The config may give the width of an MLP with no gate and as many weights."""
    width = config.width("block_ff_dim", config.width("intermediate_size", 12_288))
    multiple = config.width("block_multiple_of", 256)
    key = "block_ffn_dim_multiplier"
    multiplier = config.number(key, 1e-3, 1e3) if config.has(key) else None
    if config.boolean("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        if multiplier is not None:
            width = round_up(int(multiplier * width), multiple)
    if not 1 <= width <= MAX_WIDTH:
        raise config.error(f"the MLP's width comes to {width:,}; it must be 1 to {MAX_WIDTH:,}.")
    return width


def gguf_config(keys: GgufKeys) -> dict[str, Any]:
    kv_heads = keys.by_layer("attention.head_count_kv")
    own = {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "intermediate_size": keys.count("feed_forward_length"),
        "norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": keys.count("shortconv.l_cache"),
        "sliding_window": keys.get("attention.sliding_window") or None,
    }
    return keys.hybrid_config() | keys.rope_config() | own


FAMILY = Family(
    read,
    context=128_000,
    defaults=DEFAULTS | {"block_ffn_dim_multiplier": 1},
    harmless_keys=HARMLESS_KEYS,
    theta=1e6,
    read_gguf=lambda keys: gguf_config(keys) | {"block_auto_adjust_ff_dim": False},
)
