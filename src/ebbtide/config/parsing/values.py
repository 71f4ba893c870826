"""Turns what a user gave, as text or as a Python object, into a value of a setting's type.

Each function raises a `ValueError` whose message continues a sentence that starts with the
setting's name: "must be a whole number".
"""

import contextlib
import json
import math
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

MAX_DEPTH = 32
MAX_ITEMS = 50_000  # in one JSON value, list or config file
_MAX_INTEGER = 2**63 - 1  # what the engine's messages can carry

_TRUE = frozenset({"true", "t", "yes", "y", "on", "1"})
_FALSE = frozenset({"false", "f", "no", "n", "off", "0"})
_NUMBER_AND_UNIT = re.compile(
    r"([+-]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:[eE][+-]?\d{1,2})?)\s*([A-Za-z]*)", re.ASCII
)
_PREFIXES = "kmgt"


def parse_bool(value: Any) -> bool:
    """Takes true/false, yes/no, on/off and 1/0 in any letter case."""
    word = str(value).strip().lower()
    if word not in _TRUE | _FALSE:
        raise ValueError("must be true or false")
    return word in _TRUE


def parse_int(value: Any) -> int:
    """Takes vLLM's sizes too: `8k` is 8,000 and `8K` is 8,192."""
    expected = "must be a whole number, such as 8192, 8K (8,192) or 8k (8,000)"
    number, unit = _split_unit(value, expected)
    number *= _size_multiplier(unit, expected)
    if number != number.to_integral_value():
        raise ValueError(expected)
    return _bounded(int(number))


def parse_bytes(value: Any) -> int:
    """Takes `1500MiB` (powers of 1,024), `1.5GB` (powers of 1,000) and vLLM's `2G` and `2g`."""
    expected = "must be a size in bytes, such as 1500MiB or 4GB"
    number, unit = _split_unit(value, expected)
    if match := re.fullmatch(f"([{_PREFIXES}])(ib?|b)", unit.lower()):
        base = 1000 if match[2] == "b" else 1024
        number *= base ** (_PREFIXES.index(match[1]) + 1)
    elif unit in ("", "b", "B"):
        if number != number.to_integral_value():
            raise ValueError(expected)
    else:
        number *= _size_multiplier(unit, expected)
    if number < 0:
        raise ValueError(expected)
    return _bounded(int(number))


def parse_float(value: Any) -> float:
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(number := float(value)):
                return number
    raise ValueError("must be a finite number, such as 0.5")


def parse_text(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise ValueError("must be text")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("must be valid UTF-8 text") from None
    if "\0" in text:
        raise ValueError("must be text without a NUL character")
    return text


def parse_json_object(value: Any) -> dict[str, Any]:
    """Takes a mapping or its JSON text, and returns a copy that holds only plain data."""
    expected = 'must be a JSON object, such as {"key": 1}'
    if isinstance(value, str):
        value = _load_json(value, expected)
    if not isinstance(value, Mapping):
        raise ValueError(expected)
    copy: dict[str, Any] = _JsonCopier().copy(value, depth=1)
    return copy


def convert(value: Any, annotation: Any) -> Any:
    """Reads `value` as the type `annotation`."""
    options = alternatives(annotation)
    if len(options) > 1 or options[0] is not annotation:
        return _convert_union(value, options)
    origin = get_origin(annotation)
    if origin is Literal:
        return _choose(value, get_args(annotation))
    if origin in (tuple, list):
        return origin(convert(item, get_args(annotation)[0]) for item in _as_items(value))
    if origin in (dict, Mapping):
        return parse_json_object(value)
    parsers = {bool: parse_bool, int: parse_int, float: parse_float, str: parse_text}
    return parsers[annotation](value)


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union other than None, or the one type that is not a union."""
    if get_origin(annotation) in (Union, UnionType):
        return tuple(member for member in get_args(annotation) if member is not NoneType)
    return (annotation,)


def _convert_union(value: Any, options: Sequence[Any]) -> Any:
    problems = []
    # Any flag's value is text, so `str` gets only what no other member takes.
    for option in sorted(options, key=lambda option: option is str):
        try:
            return convert(value, option)
        except ValueError as problem:
            problems.append(str(problem).removeprefix("must be "))
    raise ValueError("must be " + ", or ".join(problems))


def _choose(value: Any, choices: Sequence[Any]) -> Any:
    # `dtype=torch.bfloat16` is common in scripts written for vLLM.
    word = str(value).strip().lower().removeprefix("torch.")
    for choice in choices:
        if word == str(choice).lower():
            return choice
    listed = ", ".join(map(str, choices))
    raise ValueError(f"must be one of {listed}" if len(choices) > 1 else f"must be {listed}")


def _as_items(value: Any) -> Sequence[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    # vLLM takes some lists as JSON: --allowed-origins '["*"]'.
    if len(items) == 1 and isinstance(items[0], str) and items[0].lstrip().startswith("["):
        items = _load_json(items[0], 'must be a list of values, or a JSON list such as ["a", "b"]')
    if len(items) > MAX_ITEMS:
        raise ValueError(f"must be a list of at most {MAX_ITEMS:,} values")
    return items


def _split_unit(value: Any, expected: str) -> tuple[Decimal, str]:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError(expected)
    if isinstance(value, int):
        return Decimal(_bounded(value)), ""
    match = _NUMBER_AND_UNIT.fullmatch(re.sub(r"(?<=\d)_(?=\d)", "", str(value).strip()))
    if match is None:
        raise ValueError(expected)
    return Decimal(match[1]), match[2]


def _size_multiplier(unit: str, expected: str) -> int:
    if not unit:
        return 1
    if len(unit) > 1 or unit.lower() not in _PREFIXES:
        raise ValueError(expected)
    return int((1024 if unit.isupper() else 1000) ** (_PREFIXES.index(unit.lower()) + 1))


def _bounded(number: int) -> int:
    if abs(number) > _MAX_INTEGER:
        raise ValueError("must be a number that fits in 64 bits")
    return number


def _load_json(text: str, expected: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{expected} ({error.msg} at character {error.pos + 1})") from None
    except RecursionError:
        raise ValueError(f"must be nested at most {MAX_DEPTH} deep") from None


class _JsonCopier:
    """Copies one value, within limits on its depth and size."""

    def __init__(self) -> None:
        self._items = 0

    def copy(self, value: Any, depth: int) -> Any:
        self._items += 1
        if depth > MAX_DEPTH:
            raise ValueError(f"must be nested at most {MAX_DEPTH} deep")
        if self._items > MAX_ITEMS:
            raise ValueError(f"must be JSON of at most {MAX_ITEMS:,} values")
        if isinstance(value, Mapping):
            return {parse_text(str(key)): self.copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.copy(item, depth + 1) for item in value]
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return parse_text(value)
        if isinstance(value, numbers.Integral):
            return _bounded(int(value))
        if isinstance(value, numbers.Real) and math.isfinite(value):
            return float(value)
        raise ValueError("must be JSON: objects, lists, text, finite numbers, booleans and null")
