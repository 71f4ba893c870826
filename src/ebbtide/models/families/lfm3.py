"""LFM3: LFM2 with a norm on both sides of each block, windows, and gated attention heads."""

from dataclasses import replace
from typing import Any

from ebbtide.models.config import Config, Family
from ebbtide.models.decoder import DecoderSpec, LayerSpec, Mixer
from ebbtide.models.families import lfm2, llama
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.norms import BlockNorms
from ebbtide.models.layers.rope import plain_rope
from ebbtide.models.tensors import Name

_GATES = (Name("self_attn.gate_proj", "attn_gate"), Name("self_attn.g_proj"))
# In GGUF, a pair that RoPE does not rotate has its frequency divided by 1e30.
_LEAST_STOPPING_DIVISOR = 1e20


def read(config: Config) -> DecoderSpec:
    query, key = (Name(f"self_attn.{part}_norm", f"attn_{part}_norm") for part in "qk")
    full = replace(
        llama.attention(config, has_bias=config.boolean("attention_bias", False)),
        qk_norms=(lfm2.norm(config, query), lfm2.norm(config, key)),
        head_gates=_GATES if config.boolean("use_attention_gate", True) else (),
    )
    mixers: dict[str, Mixer] = {"conv": lfm2.short_conv(config), "full_attention": full}
    local_rope = plain_rope(config, "rope_local_base_freq", config.head_size)
    if config.has("sliding_window"):
        cache = config.cache_spec(config.integer("sliding_window", 1, 2**63))
        mixers["sliding_attention"] = replace(full, cache=cache, rope=local_rope)
    period = ("sliding_attention", "conv", "full_attention", "conv")
    usual = ["conv", *(period[index % 4] for index in range(1, config.num_layers))]

    def norms(before: Name, after: Name) -> BlockNorms:
        has_both = config.boolean("use_sandwich_norm", True)
        return BlockNorms(lfm2.norm(config, before), lfm2.norm(config, after) if has_both else None)

    first = norms(lfm2.MIXER_NORM, Name("post_operator_norm", "post_attention_norm"))
    second = norms(lfm2.FEED_FORWARD_NORM, Name("post_ffn_norm", "post_ffw_norm"))
    mlp = lfm2.mlp(config.width("intermediate_size"))
    kinds = config.layer_types(mixers, usual)
    layers = [LayerSpec(mixers[kind], mlp, first, second) for kind in kinds]
    final_norm = lfm2.norm(config, Name("embedding_norm", "output_norm"))
    return config.decoder(llama.NAMES, layers, after_layers=[final_norm])


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    config = lfm2.gguf_config(keys)
    windowed = keys.by_layer("attention.sliding_window_pattern")
    kinds = zip(config["layer_types"], windowed, strict=True)
    divisors = config.pop("rope_scaling", {}).get("short_factor") or []
    rotated = [each for each in divisors if each < _LEAST_STOPPING_DIVISOR]
    if set(divisors[: len(rotated)]) != {1}:
        raise keys.model.fields().error("rope_freqs.weight must hold ones, and then only 1e30.")
    # A little more, so that the share is not rounded down to one pair less.
    share = min((len(rotated) + 0.25) / len(divisors), 1)
    return config | {
        "layer_types": ["sliding_attention" if is_local else kind for kind, is_local in kinds],
        "rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": share},
        "rope_local_base_freq": keys.number("rope.freq_base_swa"),
        "use_sandwich_norm": keys.has_tensor("blk.0.post_attention_norm.weight"),
    }


FAMILY = Family(
    read,
    context=128_000,
    defaults={
        **lfm2.DEFAULTS,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    },
    theta=1e6,
    partial_rotary=True,
    read_gguf=read_gguf,
)
