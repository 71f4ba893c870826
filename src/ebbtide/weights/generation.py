"""Reads generation_config.json: the sampling defaults, and the end and suppressed tokens."""

import difflib
import os
from pathlib import Path
from typing import Any

from ebbtide.config.model import ModelSettings
from ebbtide.types.checks import shown
from ebbtide.types.errors import SettingsError
from ebbtide.weights import layout
from ebbtide.weights.json_files import Fields, is_whole_number, read_json_object

_END = "eos_token_id"
_LARGEST_INTEGER = 2**31 - 1
_TINY = 1e-30  # stands for "above zero"
_NUMBER_RANGES = {
    "temperature": (0.0, 1e30),
    "top_p": (_TINY, 1.0),
    "min_p": (0.0, 1.0),
    "repetition_penalty": (_TINY, 1e30),
    "presence_penalty": (-2.0, 2.0),
    "frequency_penalty": (-2.0, 2.0),
}


def generation_file(place: Path) -> Fields:
    """`place` is the file, or a folder, which need not hold one."""
    path = place / layout.GENERATION_CONFIG if os.path.isdir(place) else place
    return Fields(read_json_object(path) if os.path.lexists(path) else {}, str(path))


def read_generation_config(
    own: Fields, config: Fields, settings: ModelSettings
) -> tuple[dict[str, Any], frozenset[int]]:
    """Returns the sampling defaults, and the end tokens.

    The model's own end tokens always count, wherever the defaults come from.
    """
    chosen = _chosen(settings.generation_config, own)
    overrides = Fields(settings.override_generation_config or {}, "override_generation_config")

    kept = {key: value for key, value in chosen.values.items() if key not in overrides.values}
    defaults = _sampling_defaults(Fields(kept, chosen.origin)) | _sampling_defaults(overrides)
    sources = (config, own, chosen, overrides)
    end_token_ids = {token_id for source in sources for token_id in token_ids_of(source, _END)}
    _refuse_unknown(overrides)

    vocab_size = config.get("vocab_size")
    limit = vocab_size if isinstance(vocab_size, int | float) else _LARGEST_INTEGER
    # Some checkpoints write -1 for "none". No id outside the vocabulary can ever be drawn.
    return defaults, frozenset(token_id for token_id in end_token_ids if 0 <= token_id < limit)


def _chosen(name: str, own: Fields) -> Fields:
    if name in ("auto", "vllm"):
        return own if name == "auto" else Fields({}, "neutral defaults")
    place = layout.local_path(name)
    if not (os.path.isfile(place) or os.path.isfile(place / layout.GENERATION_CONFIG)):
        raise SettingsError(
            f"generation_config is {name!r}; it must be auto, vllm, or a folder that holds "
            f"{layout.GENERATION_CONFIG}."
        )
    return generation_file(place)


def _sampling_defaults(fields: Fields) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for key, (low, high) in _NUMBER_RANGES.items():
        if fields.has(key):
            defaults[key] = fields.number(key, low, high)
    if fields.has("top_k"):
        defaults["top_k"] = fields.integer("top_k", -1, _LARGEST_INTEGER)
    if fields.has("max_new_tokens"):
        defaults["max_tokens"] = fields.integer("max_new_tokens", 1, _LARGEST_INTEGER)
    if fields.has("skip_special_tokens"):
        defaults["skip_special_tokens"] = fields.boolean("skip_special_tokens", True)
    return defaults


def token_ids_of(fields: Fields, key: str) -> list[int]:
    value = fields.get(key, [])
    token_ids = list(value) if isinstance(value, list | tuple) else [value]
    if not all(is_whole_number(token_id) for token_id in token_ids):
        raise fields.wrong(key, "a token id or a list of them")
    return [int(token_id) for token_id in token_ids]


def _refuse_unknown(overrides: Fields) -> None:
    if unknown := overrides.unasked():
        key = unknown[0]
        known = sorted(overrides.asked)
        nearest = difflib.get_close_matches(str(key), known, n=1)
        advice = f"Did you mean {nearest[0]}?" if nearest else f"It takes {', '.join(known)}."
        raise SettingsError(f"override_generation_config cannot set {shown(key)}. {advice}")
