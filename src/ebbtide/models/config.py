"""Reads config.json into the decoder's settings, and accounts for every key in it."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ebbtide.config.model import ModelSettings
from ebbtide.models.config_keys import HARMLESS_KEYS, UNSUPPORTED_KEYS
from ebbtide.models.families import FAMILIES, Family
from ebbtide.models.rope import MAX_CONTEXT, Positions, read_positions
from ebbtide.models.structure import (
    MAX_HEAD_SIZE,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_VOCAB_SIZE,
    MAX_WIDTH,
    DecoderConfig,
)
from ebbtide.ops import Activation
from ebbtide.types.checks import shown
from ebbtide.types.errors import SettingsError
from ebbtide.weights.files import ModelFiles
from ebbtide.weights.json_files import Fields

_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def read_decoder_config(
    files: ModelFiles, settings: ModelSettings
) -> tuple[DecoderConfig, list[str]]:
    """Also returns the notices that the user should get."""
    source = "the metadata" if files.gguf else "config.json"
    overridden = " with hf_overrides" if settings.hf_overrides else ""
    origin = f"{source} of {files.name}{overridden}"
    family = _find_family(Fields(files.config, origin))
    fields = Fields({**family.defaults, **files.config}, origin)

    hidden_size = fields.integer(family.keys.hidden_size, 1, MAX_WIDTH)
    num_heads = fields.integer(family.keys.num_heads, 1, MAX_HEADS)
    num_layers = fields.integer(family.keys.num_layers, 1, MAX_LAYERS)
    head_size = _read_head_size(fields, family, hidden_size, num_heads)
    positions = _read_positions(fields, family, head_size, settings)
    notices = [*positions.notices, *_check_max_model_len(positions, settings)]
    usual_inner = 4 * hidden_size if family.keys.intermediate_size == "n_inner" else None
    epsilon_key = family.keys.norm_epsilon
    config = DecoderConfig(
        names=family.names,
        vocab_size=fields.integer("vocab_size", 1, MAX_VOCAB_SIZE),
        embedding_size=hidden_size,
        hidden_size=hidden_size,
        intermediate_size=fields.integer(family.keys.intermediate_size, 1, MAX_WIDTH, usual_inner),
        num_heads=num_heads,
        num_kv_heads=_read_num_kv_heads(fields, num_heads),
        head_size=head_size,
        activation=_read_activation(fields, family),
        tied_embeddings=fields.boolean("tie_word_embeddings", False),
        context=max(positions.context, settings.max_model_len or 0),
        windows=(None,) * num_layers,
        ropes=(positions.rope,) * num_layers,
        score_scales=(head_size**-0.5,) * num_layers,
        norm_epsilon=fields.number(epsilon_key, 0, 1, default=1e-6) if epsilon_key else 1e-5,
        kv_dtype="int8" if settings.kv_cache_dtype == "int8" else "bfloat16",
    )
    config = family.refine(fields, config)
    config = replace(config, windows=_windows_in_effect(fields, family, config))
    return config, notices + _account_for_other_keys(fields, files.config, family, settings)


def _find_family(fields: Fields) -> Family:
    architectures = fields.get("architectures", [])
    model_type = fields.get("model_type")
    if not isinstance(architectures, list | tuple):
        raise fields.wrong("architectures", "a list of names")
    # The first Llama conversions wrote LLaMAForCausalLM.
    names = [name.lower() for name in architectures if isinstance(name, str)]
    for family in FAMILIES:
        if family.architecture.lower() in names:
            return family
        if not architectures and family.model_type == model_type:
            return family
    supported = ", ".join(family.architecture for family in FAMILIES)
    if not architectures and model_type is None:
        raise fields.error(f"it names no architecture. These are supported: {supported}.")
    name = architectures[0] if architectures else model_type
    raise fields.error(f"architecture {shown(name)} is not supported. These are: {supported}.")


def _read_activation(fields: Fields, family: Family) -> Activation:
    key = family.keys.activation
    name = fields.get(key, family.defaults.get(key, "silu"))
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise fields.wrong(key, f"one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _read_head_size(fields: Fields, family: Family, hidden_size: int, num_heads: int) -> int:
    if not fields.has("head_dim") and hidden_size % num_heads:
        raise fields.error(
            f"{family.keys.hidden_size} {hidden_size} is not a multiple of "
            f"{family.keys.num_heads} {num_heads}, and there is no head_dim."
        )
    head_size = hidden_size // num_heads
    if fields.has("head_dim"):
        head_size = fields.integer("head_dim", 1, MAX_WIDTH)
    if head_size > MAX_HEAD_SIZE:
        raise fields.error(f"head_dim comes to {head_size:,}; the limit is {MAX_HEAD_SIZE:,}.")
    return head_size


def _read_num_kv_heads(fields: Fields, num_heads: int) -> int:
    key = "num_key_value_heads"
    num_kv_heads = fields.integer(key, 1, MAX_HEADS, num_heads)
    if num_heads % num_kv_heads:
        raise fields.wrong(key, f"a divisor of num_attention_heads, which is {num_heads}")
    return num_kv_heads


def _read_positions(
    fields: Fields, family: Family, head_size: int, settings: ModelSettings
) -> Positions:
    if family.theta is None:
        table_rows = fields.integer(family.keys.context, 1, MAX_CONTEXT, family.context)
        return Positions(None, table_rows, table_rows)
    context = _read_context(fields, family)
    positions = read_positions(
        fields, head_size, context, family.theta, family.partial_rotary, settings.max_model_len
    )
    if family.scaling_extends_context:
        return positions
    return replace(positions, context=context, longest_context=context)


def _read_context(fields: Fields, family: Family) -> int:
    lengths = [fields.integer(key, 1, MAX_CONTEXT) for key in _CONTEXT_KEYS if fields.has(key)]
    # Qwen2.5-1M needs attention in chunks only past the context that it was trained on.
    key = "dual_chunk_attention_config"
    if isinstance(fields.values.get(key), dict):
        chunks = Fields(fields.get(key), f"{key} in {fields.origin}")
        lengths.append(chunks.integer("original_max_position_embeddings", 1, MAX_CONTEXT))
    # Tokenizers write an enormous model_max_length for "no limit", and some configs copy it.
    stated = fields.get("model_max_length")
    if type(stated) is int and 0 < stated <= MAX_CONTEXT:
        return stated
    return min(lengths, default=family.context)


def _check_max_model_len(positions: Positions, settings: ModelSettings) -> list[str]:
    asked = settings.max_model_len
    if asked is None or asked <= positions.longest_context:
        return []
    problem = (
        f"max_model_len is {asked:,}, but the context of {settings.model} is "
        f"{positions.longest_context:,} tokens."
    )
    if positions.rope is None:
        raise SettingsError(f"{problem} Lower it: the model has no weights for later positions.")
    is_allowed = os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() in ("1", "true")
    if not is_allowed or asked > MAX_CONTEXT:
        raise SettingsError(f"{problem} Lower it, or set RoPE scaling with --hf-overrides.")
    return [f"{problem} Expect poor text past that."]


def _windows_in_effect(
    fields: Fields, family: Family, config: DecoderConfig
) -> tuple[int | None, ...]:
    window = max(each or 0 for each in config.windows)
    if window >= config.context:
        return (None,) * config.num_layers
    if window and not family.has_windows:
        # vLLM would apply the window and transformers would not, so neither is a safe guess.
        raise fields.error(
            f"it sets sliding_window {window}, which {family.architecture} does not have. With "
            "--hf-overrides, set sliding_window to null or architectures to MistralForCausalLM."
        )
    return config.windows


def _account_for_other_keys(
    fields: Fields, stated: Mapping[str, Any], family: Family, settings: ModelSettings
) -> list[str]:
    unknown = []
    for key in fields.unasked():
        value = stated.get(key)
        if key in UNSUPPORTED_KEYS:
            if value is not None and value != UNSUPPORTED_KEYS[key]:
                raise fields.error(
                    f"{key} is {shown(value)}, which is not supported in {family.architecture}."
                )
        elif key in HARMLESS_KEYS or key in family.harmless_keys or value is None:
            continue
        elif key in (settings.hf_overrides or {}):
            nearest = difflib.get_close_matches(str(key), sorted(fields.asked), n=1)
            advice = f" Did you mean {nearest[0]}?" if nearest else ""
            raise SettingsError(f"hf_overrides sets {shown(key)}, which nothing reads.{advice}")
        elif not key.startswith("_"):
            unknown.append(key)
    if not unknown:
        return []
    # Training tools leave many notes here. Refusing them would refuse models that run right.
    return [f"{fields.origin} has keys that this architecture does not read: {shown(unknown)}"]
