"""Llama, and the parts of it that most other families keep."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ebbtide.models.config import Config, Family
from ebbtide.models.decoder import DecoderNames, DecoderSpec, FeedForward, LayerSpec, Mixer
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.attention import AttentionSpec
from ebbtide.models.layers.feed_forward import MlpSpec
from ebbtide.models.layers.norms import BlockNorms, NormSpec
from ebbtide.models.tensors import Name
from ebbtide.weights.gguf.tensors import GgufTensor

NAMES = DecoderNames(("model.", ""), Name("embed_tokens", "token_embd"), Name("layers", "blk"))
INPUT_NORM = Name("input_layernorm", "attn_norm")
FINAL_NORM = Name("norm", "output_norm")


def norm(config: Config, name: Name, offset: float = 0.0) -> NormSpec:
    return NormSpec(name, config.number("rms_norm_eps", 0, 1, default=1e-6), offset=offset)


def qk_norms(config: Config, offset: float = 0.0) -> tuple[NormSpec, NormSpec]:
    query, key = Name("self_attn.q_norm", "attn_q_norm"), Name("self_attn.k_norm", "attn_k_norm")
    return norm(config, query, offset), norm(config, key, offset)


def attention(config: Config, window: int | None = None, has_bias: bool = False) -> AttentionSpec:
    return AttentionSpec(
        qkv=tuple(Name(f"self_attn.{part}_proj", f"attn_{part}") for part in "qkv"),
        output=Name("self_attn.o_proj", "attn_output"),
        num_heads=config.num_heads,
        cache=config.cache_spec(window),
        scale=config.head_size**-0.5,
        rope=config.rope,
        qkv_bias=has_bias,
        output_bias=has_bias,
    )


def mlp(config: Config, has_bias: bool = False, activation_key: str = "hidden_act") -> MlpSpec:
    return MlpSpec(
        up=(Name("mlp.gate_proj", "ffn_gate"), Name("mlp.up_proj", "ffn_up")),
        down=Name("mlp.down_proj", "ffn_down"),
        width=config.width("intermediate_size"),
        activation=config.activation(activation_key),
        has_bias=has_bias,
    )


def decoder(
    config: Config, mixers: Sequence[Mixer], feed_forwards: Sequence[FeedForward]
) -> DecoderSpec:
    """With an RMSNorm before each block, and one before the head."""
    first = BlockNorms(norm(config, INPUT_NORM))
    second = BlockNorms(norm(config, Name("post_attention_layernorm", "ffn_norm")))
    layers = [LayerSpec(*each, first, second) for each in zip(mixers, feed_forwards, strict=True)]
    return config.decoder(NAMES, layers, after_layers=[norm(config, FINAL_NORM)])


def read(config: Config) -> DecoderSpec:
    # Conversions from Qwen keep its window, with the switch that turns it off.
    windows = config.windows(enabled=config.boolean("use_sliding_window", True))
    if window := max(config.cache_spec(each).sliding_window or 0 for each in windows):
        # vLLM would apply the window and transformers would not, so neither is a safe guess.
        raise config.error(
            f"it sets sliding_window {window}, which {config.architecture} does not have. With "
            "--hf-overrides, set sliding_window to null or architectures to MistralForCausalLM."
        )
    mixer = attention(config, has_bias=config.boolean("attention_bias", False))
    feed_forward = mlp(config, config.boolean("mlp_bias", False))
    return decoder(config, [mixer] * config.num_layers, [feed_forward] * config.num_layers)


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    """Mistral and Mixtral go by this name too, and the converter drops their window."""
    if keys.get("expert_count"):
        return keys.llama_config() | keys.moe_config() | {"model_type": "mixtral"}
    return keys.llama_config() | {"mlp_bias": keys.has_tensor("blk.0.ffn_down.bias")}


def restore_gguf(keys: GgufKeys, tensor: GgufTensor) -> GgufTensor:
    """The converter puts the rows of Q and K that RoPE pairs side by side."""
    is_permuted = re.search(r"\.attn_[qk]\.", tensor.name)
    return replace(tensor, paired_head_size=keys.head_size()) if is_permuted else tensor


FAMILY = Family(read, context=2048, read_gguf=read_gguf, restore_gguf=restore_gguf)
