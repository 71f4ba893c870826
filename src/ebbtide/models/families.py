"""The architectures: each one's names and defaults, and how it departs from Llama's decoder.

`config.py` reads the sizes and RoPE, which all share. A family's `refine` reads the rest.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ebbtide.models import names
from ebbtide.models.names import TensorNames
from ebbtide.models.rope import plain_rope
from ebbtide.models.structure import (
    MAX_EXPERTS,
    MAX_EXPERTS_IN_ALL,
    MAX_LAYERS,
    MAX_WIDTH,
    DecoderConfig,
    ExpertsConfig,
)
from ebbtide.types.checks import shown
from ebbtide.weights.json_files import Fields, is_whole_number


@dataclass(frozen=True)
class Keys:
    """What a family's config calls the settings that all have. None: it has no such key."""

    hidden_size: str = "hidden_size"
    intermediate_size: str = "intermediate_size"
    num_layers: str = "num_hidden_layers"
    num_heads: str = "num_attention_heads"
    activation: str = "hidden_act"
    norm_epsilon: str | None = "rms_norm_eps"
    context: str = "max_position_embeddings"


@dataclass(frozen=True)
class Family:
    architecture: str
    model_type: str
    refine: Callable[[Fields, DecoderConfig], DecoderConfig]
    context: int  # where the config has none
    # What transformers assumes for other keys that a config leaves out. A null is not left out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    names: TensorNames = names.LLAMA
    keys: Keys = Keys()
    harmless_keys: tuple[str, ...] = ()  # beside those that any config may have
    theta: float | None = 10_000.0  # RoPE's default; None where positions are learned
    partial_rotary: bool = False
    scaling_extends_context: bool = True  # false where the config's context already counts it
    has_windows: bool = True


def _read_windows(
    fields: Fields,
    num_layers: int,
    is_windowed: Callable[[int], bool] = lambda _: True,
    enabled: bool = True,
) -> tuple[int | None, ...]:
    """`layer_types` says which layers have the window. Older configs leave it to `is_windowed`."""
    window = None
    if fields.has("sliding_window") and enabled:
        window = fields.integer("sliding_window", 1, 2**63)
    usual_types = [
        "sliding_attention" if window and is_windowed(index) else "full_attention"
        for index in range(num_layers)
    ]
    layer_types = fields.get("layer_types", usual_types)
    if not isinstance(layer_types, list | tuple) or len(layer_types) != num_layers:
        raise fields.wrong("layer_types", f"a list with an entry for each of {num_layers} layers")
    for layer_type in layer_types:
        if layer_type not in ("full_attention", "sliding_attention"):
            raise fields.error(
                f"layer_types has {shown(layer_type)}; only full_attention and sliding_attention "
                "are supported."
            )
    if "sliding_attention" in layer_types and not enabled:
        raise fields.wrong("use_sliding_window", "true, since layer_types has sliding_attention")
    if "sliding_attention" in layer_types and window is None:
        raise fields.wrong("sliding_window", "a number of tokens, since layer_types uses it")
    return tuple(window if each == "sliding_attention" else None for each in layer_types)


def _read_experts(
    fields: Fields, layers: frozenset[int], usual_count: int, width: int, renormalize: bool
) -> ExpertsConfig:
    # transformers takes either name, and has saved both.
    key = "num_local_experts" if fields.has("num_local_experts") else "num_experts"
    count = fields.integer(key, 1, MAX_EXPERTS, usual_count)
    if fields.get("num_experts", count) != count:
        raise fields.wrong("num_experts", f"{count}, as num_local_experts is")
    if count * len(layers) > MAX_EXPERTS_IN_ALL:
        raise fields.error(
            f"its layers have {count * len(layers):,} experts; the limit is {MAX_EXPERTS_IN_ALL:,}."
        )
    top_k = fields.integer("num_experts_per_tok", 1, count)
    return ExpertsConfig(layers, count, top_k, width, renormalize)


def _read_cap(fields: Fields, key: str) -> float | None:
    return fields.number(key, 1e-3, 1e6) if fields.has(key) else None


def _with_attention_bias(fields: Fields, config: DecoderConfig) -> DecoderConfig:
    has_bias = fields.boolean("attention_bias", False)
    return replace(config, qkv_bias=has_bias, output_bias=has_bias)


def _mistral(fields: Fields, config: DecoderConfig, windows_enabled: bool = True) -> DecoderConfig:
    return replace(
        _with_attention_bias(fields, config),
        mlp_bias=fields.boolean("mlp_bias", False),
        windows=_read_windows(fields, config.num_layers, enabled=windows_enabled),
    )


def _llama(fields: Fields, config: DecoderConfig) -> DecoderConfig:
    # Conversions from Qwen keep its window, with the switch that turns it off.
    return _mistral(fields, config, fields.boolean("use_sliding_window", True))


def _mixtral(fields: Fields, config: DecoderConfig) -> DecoderConfig:
    layers = frozenset(range(config.num_layers))
    return replace(
        config,
        windows=_read_windows(fields, config.num_layers),
        experts=_read_experts(fields, layers, 8, config.intermediate_size, renormalize=True),
    )


def _with_qwen_windows(fields: Fields, config: DecoderConfig, first_layer: int) -> DecoderConfig:
    enabled = fields.boolean("use_sliding_window", False)
    windows = _read_windows(fields, config.num_layers, lambda index: index >= first_layer, enabled)
    return replace(config, windows=windows)


def _qwen2(fields: Fields, config: DecoderConfig) -> DecoderConfig:
    first_windowed = fields.integer("max_window_layers", 0, 2**63, 28)
    return replace(_with_qwen_windows(fields, config, first_windowed), qkv_bias=True)


def _with_qwen3_attention(fields: Fields, config: DecoderConfig) -> DecoderConfig:
    if not fields.boolean("use_qk_norm", True):  # Qwen3-Coder states it
        raise fields.wrong("use_qk_norm", "true in this architecture")
    return replace(_with_attention_bias(fields, config), qk_norm=True)


def _qwen3(fields: Fields, config: DecoderConfig) -> DecoderConfig:
    return _with_qwen3_attention(fields, _qwen2(fields, config))


def _qwen3_moe(fields: Fields, config: DecoderConfig) -> DecoderConfig:
    dense_layers = fields.get("mlp_only_layers", [])
    if not isinstance(dense_layers, list | tuple) or not all(map(is_whole_number, dense_layers)):
        raise fields.wrong("mlp_only_layers", "a list of layer numbers")
    step = fields.integer("decoder_sparse_step", 1, MAX_LAYERS, 1)
    layers = frozenset(range(step - 1, config.num_layers, step)).difference(dense_layers)
    width = fields.integer("moe_intermediate_size", 1, MAX_WIDTH, 768)
    experts = _read_experts(fields, layers, 128, width, fields.boolean("norm_topk_prob", False))
    config = _with_qwen_windows(fields, _with_qwen3_attention(fields, config), first_layer=0)
    return replace(config, experts=experts)


def _gemma(fields: Fields, config: DecoderConfig, period: int) -> DecoderConfig:
    """The last of every `period` layers has full attention."""
    score_scale = fields.number("query_pre_attn_scalar", 1e-6, 1e9, 256) ** -0.5
    return replace(
        _with_attention_bias(fields, config),
        windows=_read_windows(fields, config.num_layers, lambda index: (index + 1) % period > 0),
        score_scales=(score_scale,) * config.num_layers,
        norm_kind="rms_plus_one",
        norm_placement="around",
        embedding_scale=math.sqrt(config.hidden_size),
        logit_cap=_read_cap(fields, "final_logit_softcapping"),
    )


def _gemma2(fields: Fields, config: DecoderConfig) -> DecoderConfig:
    period = fields.integer("sliding_window_pattern", 2, 2, default=2)
    score_cap = _read_cap(fields, "attn_logit_softcapping")
    return replace(_gemma(fields, config, period), score_cap=score_cap)


def _gemma3(fields: Fields, config: DecoderConfig) -> DecoderConfig:
    config = _gemma(fields, config, fields.integer("sliding_window_pattern", 1, 2**63, 6))
    # The config's theta and scaling are for the full layers alone.
    local = plain_rope(fields, "rope_local_base_freq", config.head_size)
    ropes = [local if window else config.ropes[0] for window in config.windows]
    return replace(config, qk_norm=True, ropes=tuple(ropes))


def _phi3(fields: Fields, config: DecoderConfig) -> DecoderConfig:
    return replace(config, windows=_read_windows(fields, config.num_layers))


def _opt(fields: Fields, config: DecoderConfig) -> DecoderConfig:
    has_bias = fields.boolean("enable_bias", True)
    has_weights = fields.boolean("layer_norm_elementwise_affine", True)
    norms_before = fields.boolean("do_layer_norm_before", True)
    return replace(
        config,
        embedding_size=fields.integer("word_embed_proj_dim", 1, MAX_WIDTH, config.hidden_size),
        norm_kind="layer" if has_weights else "layer_without_weights",
        norm_placement="before" if norms_before else "after",
        has_final_norm=not fields.boolean("_remove_final_layer_norm", False) and norms_before,
        qkv_bias=has_bias,
        output_bias=has_bias,
        gated_mlp=False,
        mlp_bias=has_bias,
        first_position_row=2,
    )


def _gpt2(fields: Fields, config: DecoderConfig) -> DecoderConfig:
    scales = config.score_scales
    if not fields.boolean("scale_attn_weights", True):
        scales = (1.0,) * config.num_layers
    if fields.boolean("scale_attn_by_inverse_layer_idx", False):
        scales = tuple(scale / depth for depth, scale in enumerate(scales, start=1))
    return replace(
        config,
        score_scales=scales,
        norm_kind="layer",
        qkv_bias=True,
        output_bias=True,
        gated_mlp=False,
        mlp_bias=True,
        first_position_row=0,
    )


_MISTRAL_DEFAULTS = {"num_key_value_heads": 8, "sliding_window": 4096}
_QWEN_DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096}
_ROUTER_TRAINING = ("output_router_logits", "router_aux_loss_coef", "router_jitter_noise")
# A multimodal config leaves out whatever equals these, sizes too.
_GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA3 = Family(
    "Gemma3ForCausalLM",
    "gemma3_text",
    _gemma3,
    context=131_072,
    defaults=_GEMMA_DEFAULTS | {"vocab_size": 262_208},
    names=names.GEMMA3,
    keys=Keys(activation="hidden_activation"),
    harmless_keys=(
        *("hidden_act", "vision_config", "mm_tokens_per_image"),
        *("boi_token_index", "eoi_token_index", "image_token_index"),
    ),
    theta=1e6,
    scaling_extends_context=False,
)

FAMILIES = (
    Family("LlamaForCausalLM", "llama", _llama, context=2048, has_windows=False),
    Family("MistralForCausalLM", "mistral", _mistral, 131_072, _MISTRAL_DEFAULTS),
    Family("MinistralForCausalLM", "ministral", _mistral, 131_072, _MISTRAL_DEFAULTS),
    Family(
        "MixtralForCausalLM",
        "mixtral",
        _mixtral,
        context=131_072,
        defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2},
        harmless_keys=_ROUTER_TRAINING,
        theta=1e6,
    ),
    Family("Qwen2ForCausalLM", "qwen2", _qwen2, 32_768, _QWEN_DEFAULTS),
    Family("Qwen3ForCausalLM", "qwen3", _qwen3, 32_768, _QWEN_DEFAULTS | {"head_dim": 128}),
    Family(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        _qwen3_moe,
        context=32_768,
        defaults=_QWEN_DEFAULTS | {"num_key_value_heads": 4, "num_experts_per_tok": 8},
        harmless_keys=(
            *(*_ROUTER_TRAINING, "max_window_layers"),
            *("qkv_bias", "shared_expert_intermediate_size"),  # their tensors would be left over
        ),
    ),
    Family(
        "Gemma2ForCausalLM",
        "gemma2",
        _gemma2,
        context=8192,
        defaults=_GEMMA_DEFAULTS
        | {"vocab_size": 256_000, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
        names=names.GEMMA,
        keys=Keys(activation="hidden_activation"),
        harmless_keys=("hidden_act", "sliding_window_size"),
    ),
    _GEMMA3,
    replace(_GEMMA3, architecture="Gemma3ForConditionalGeneration", model_type="gemma3"),
    Family(
        "Phi3ForCausalLM",
        "phi3",
        _phi3,
        context=4096,
        defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
        names=names.PHI3,
        harmless_keys=("auto_map", "full_attn_mod", "interpolate_factor"),
        partial_rotary=True,
    ),
    Family(
        "OPTForCausalLM",
        "opt",
        _opt,
        context=2048,
        defaults={"activation_function": "relu", "tie_word_embeddings": True},
        names=names.OPT,
        keys=Keys(intermediate_size="ffn_dim", activation="activation_function", norm_epsilon=None),
        harmless_keys=("activation_dropout", "dropout", "init_std", "layerdrop"),
        theta=None,
    ),
    Family(
        "GPT2LMHeadModel",
        "gpt2",
        _gpt2,
        context=1024,
        defaults={
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": True,
        },
        names=names.GPT2,
        keys=Keys(
            hidden_size="n_embd",
            intermediate_size="n_inner",
            num_layers="n_layer",
            num_heads="n_head",
            activation="activation_function",
            norm_epsilon="layer_norm_epsilon",
            context="n_positions",
        ),
        harmless_keys=(
            *("attn_pdrop", "n_ctx", "n_special", "output_past", "predict_special_tokens"),
            *("reorder_and_upcast_attn", "summary_activation", "summary_first_dropout"),
            *("summary_proj_to_labels", "summary_type", "summary_use_proj"),
        ),
        theta=None,
    ),
)
