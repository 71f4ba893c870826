"""Reads `--structured-outputs-config`, whose keys are vLLM's."""

from typing import Any, NamedTuple

from ebbtide.config.parsing.checking import notice
from ebbtide.config.parsing.values import parse_bool, parse_json_object

_OWN_BACKENDS = ("auto", "guidance")
_OTHER_BACKENDS = ("xgrammar", "outlines", "lm-format-enforcer")


class StructuredOutputsConfig(NamedTuple):
    """Each holds for every request."""

    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    enable_in_reasoning: bool = False  # the grammar starts at once, and nothing is thought first


def parse_backend(value: Any) -> str:
    if value not in _OWN_BACKENDS + _OTHER_BACKENDS:
        raise ValueError(f"must name one of {', '.join(_OWN_BACKENDS + _OTHER_BACKENDS)}")
    if value in _OTHER_BACKENDS:
        notice(f"The backend {value}", "llguidance enforces every kind of structured output")
    return "guidance"


def parse_config(value: Any) -> dict[str, Any]:
    """Returns the fields of a `StructuredOutputsConfig`, and perhaps `reasoning_parser`."""
    given = parse_json_object(value)
    parse_backend(given.pop("backend", "auto"))
    given.pop("disable_fallback", None)  # there is only one backend, so none is fallen back to
    parser = given.pop("reasoning_parser", None)
    if given.keys() - StructuredOutputsConfig._fields:
        keys = ", ".join(("backend", "reasoning_parser", *StructuredOutputsConfig._fields))
        raise ValueError(f"must have no keys but {keys}")
    try:
        config: dict[str, Any] = {name: parse_bool(flag) for name, flag in given.items()}
    except ValueError:
        raise ValueError(f"must have true or false for {' and '.join(given)}") from None
    if parser:
        config["reasoning_parser"] = parser
    return config
