"""Muse Glimmer's text model: gated attention, RoPE in some layers only, and normed embeddings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ebbtide.models.config import Config, Family
from ebbtide.models.decoder import DecoderSpec, LayerSpec
from ebbtide.models.families import gemma3, llama
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.embeddings import NormedEmbeddings
from ebbtide.models.layers.norms import BlockNorms, NormSpec
from ebbtide.models.tensors import Name
from ebbtide.weights.gguf.tensors import GgufTensor

_NORM_OFFSET = 1.0  # in the layers, and not before the head
_PERIOD = 4  # of the full layers, counted back from the last
_QUERY_FACTOR = 3.87
# `read_gguf` has checked GGUF's norms of queries and keys, which hold only a factor.
NAMES = gemma3.NAMES._replace(
    passed_over=r"(model\.)?vision_(tower|adapter|projection)\..*|blk\.\d+\.attn_[qk]_norm\.weight"
)


def _has_rope(config: Config, usual: Sequence[bool]) -> list[bool]:
    """As in transformers, a layer's theta says only whether it has RoPE."""
    thetas = config.get("layer_rope_theta", usual)
    if not (
        isinstance(thetas, list | tuple)
        and len(thetas) == config.num_layers
        and all(isinstance(each, int | float) for each in thetas)
    ):
        raise config.wrong("layer_rope_theta", f"a number for each of {config.num_layers} layers")
    return list(map(bool, thetas))


def read(config: Config) -> DecoderSpec:
    epsilon, post_epsilon = (config.number(key, 0, 1) for key in ("rms_norm_eps", "post_norm_eps"))

    def norms(before: Name, after: Name) -> BlockNorms:
        return BlockNorms(
            NormSpec(before, epsilon, offset=_NORM_OFFSET),
            NormSpec(after, post_epsilon, offset=_NORM_OFFSET),
        )

    is_local = [(config.num_layers - 1 - at) % _PERIOD > 0 for at in range(config.num_layers)]
    windows = config.windows(is_local.__getitem__)
    bare_norm = NormSpec.without_weights(epsilon)
    mixers = [
        replace(
            llama.attention(config, window, config.boolean("attention_bias", False)),
            scale=config.factor("qk_scale_factor") * config.head_size**-0.5,
            rope=config.rope if rotates else None,
            qk_norms=(bare_norm, bare_norm),
            element_gates=Name("self_attn.gate_proj", "attn_gate"),
        )
        for window, rotates in zip(windows, _has_rope(config, is_local), strict=True)
    ]
    first = norms(llama.INPUT_NORM, Name("post_attention_layernorm", "post_attention_norm"))
    second = norms(
        Name("pre_feedforward_layernorm", "ffn_norm"),
        Name("post_feedforward_layernorm", "post_ffw_norm"),
    )
    mlp = llama.mlp(config, activation_key="hidden_activation")
    layers = [LayerSpec(mixer, mlp, first, second) for mixer in mixers]
    stages = [NormedEmbeddings(bare_norm)], [NormSpec(llama.FINAL_NORM, epsilon)]
    return replace(
        config.decoder(NAMES, layers, *stages),
        logit_scale=config.factor("output_multiplier"),
        logit_softcap=config.softcap("final_logit_softcapping"),
    )


def _query_factor(keys: GgufKeys) -> float:
    """The converter makes up weights for the norms: this factor for queries, and 1 for keys."""
    found: dict[str, set[float]] = {"q": set(), "k": set()}
    for part, values in found.items():
        for index in range(keys.count("block_count")):
            values.update(keys.floats(f"blk.{index}.attn_{part}_norm.weight", keys.head_size()))
    if len(found["q"]) > 1 or found["k"] - {1.0}:
        raise keys.model.fields().error(
            "its attn_q_norm must hold one factor throughout, and its attn_k_norm ones."
        )
    return max(found["q"], default=_QUERY_FACTOR)


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    kinds = keys.layer_types(_PERIOD)
    config = keys.llama_config()
    return config | {
        "layer_types": kinds,
        "layer_rope_theta": [int(kind == "sliding_attention") for kind in kinds],
        "rope_theta": keys.number("rope.freq_base_swa", config["rope_theta"]),
        "sliding_window": keys.count("attention.sliding_window"),
        "qk_scale_factor": _query_factor(keys),
        "output_multiplier": keys.number("logit_scale"),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


def restore_gguf(keys: GgufKeys, tensor: GgufTensor) -> GgufTensor:
    if tensor.name.startswith("blk.") and tensor.name.endswith("norm.weight"):
        return replace(tensor, added=_NORM_OFFSET)
    return llama.restore_gguf(keys, tensor)


FAMILY = Family(
    read,
    context=131_072,
    defaults={
        "vocab_size": 202_048,
        "hidden_size": 6656,
        "intermediate_size": 19_968,
        "num_hidden_layers": 52,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "sliding_window": 2048,
        "rms_norm_eps": 1e-5,
        "post_norm_eps": 1e-8,
        "qk_scale_factor": _QUERY_FACTOR,
        "output_multiplier": 26**-0.5,
        "final_logit_softcapping": 20.0,
    },
    harmless_keys=(
        *("vision_config", "image_token_id", "video_token_id"),
        *("out_hidden_size", "projector_hidden_size", "projector_hidden_act"),
    ),
    read_gguf=read_gguf,
    restore_gguf=restore_gguf,
)
