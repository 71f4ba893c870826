"""Turns what a user gave, as text or as a Python object, into a value of a setting's type.

Each function raises a `ValueError` whose message continues a sentence that starts with the
setting's name: "must be a whole number".
"""

import contextlib
import itertools
import json
import math
import numbers
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from ebbtide.types.checks import INT64_MAX
from ebbtide.types.coercion import as_bool

MAX_DEPTH = 32
MAX_ITEMS = 50_000  # in one JSON value, list or config file

_NUMBER_AND_UNIT = re.compile(
    r"([+-]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:[eE][+-]?\d{1,2})?)\s*([A-Za-z]*)", re.ASCII
)
_DECIMAL = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BINARY = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_UNITS = {"": 1} | _DECIMAL | _BINARY
_BYTE_UNITS = {  # in any letter case
    "b": 1,
    **{prefix + "b": size for prefix, size in _DECIMAL.items()},
    **{prefix.lower() + end: size for prefix, size in _BINARY.items() for end in ("i", "ib")},
}
_SECONDS_IN = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_PART_OF_DURATION = re.compile(
    r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15}) ?(ms|sec|s|min|m|h|d) ?", re.ASCII
)


def parse_bool(value: Any) -> bool:
    """Takes true/false, yes/no, on/off and 1/0 in any letter case."""
    if not isinstance(flag := as_bool(str(value).strip()), bool):
        raise ValueError("must be true or false")
    return flag


def parse_int(value: Any) -> int:
    """Takes vLLM's sizes too: `8k` is 8,000 and `8K` is 8,192."""
    expected = "must be a whole number, such as 8192, 8K (8,192) or 8k (8,000)"
    number, unit = _split_unit(value, expected)
    if unit not in _UNITS or (number * _UNITS[unit]).denominator > 1:
        raise ValueError(expected)
    return _bounded(int(number * _UNITS[unit]))


def parse_bytes(value: Any) -> int:
    """Takes `1500MiB` (powers of 1,024), `1.5GB` (powers of 1,000) and vLLM's `2G` and `2g`."""
    expected = "must be a size in bytes, such as 1500MiB or 4GB"
    number, unit = _split_unit(value, expected)
    size = _UNITS.get(unit) or _BYTE_UNITS.get(unit.lower())
    if size is None or number < 0 or (size == 1 and number.denominator > 1):
        raise ValueError(expected)
    return _bounded(int(number * size))


def parse_float(value: Any) -> float:
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(number := float(value)):
                return number
    raise ValueError("must be a finite number, such as 0.5")


def parse_seconds(value: Any) -> float:
    """Takes a number of seconds, or units as Ollama and Prometheus have them: `500ms`, `1h30m`."""
    with contextlib.suppress(ValueError):
        return parse_float(value)
    text = value.strip().lower() if isinstance(value, str) else ""
    if not text or _PART_OF_DURATION.sub("", text):
        raise ValueError("must be a time in seconds or with a unit, such as 90, 500ms, 10m or 2h")
    parts = _PART_OF_DURATION.findall(text)
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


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
    copy: dict[str, Any] = _plain_copy(value, depth=1, counter=itertools.count(1))
    return copy


def convert(value: Any, annotation: Any) -> Any:
    """Reads `value` as the type `annotation`. A union needs a parser of its own."""
    kind = alternatives(annotation)[0]
    origin = get_origin(kind)
    if origin is Literal:
        return _choose(value, get_args(kind))
    if origin is tuple:
        return tuple(convert(item, get_args(kind)[0]) for item in as_items(value))
    if origin is Mapping:
        return parse_json_object(value)
    return {bool: parse_bool, int: parse_int, float: parse_float, str: parse_text}[kind](value)


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union other than None, or the one type that is not a union."""
    if get_origin(annotation) in (Union, UnionType):
        return tuple(member for member in get_args(annotation) if member is not NoneType)
    return (annotation,)


def _choose(value: Any, choices: Sequence[Any]) -> Any:
    # `dtype=torch.bfloat16` is common in scripts written for vLLM.
    word = str(value).strip().lower().removeprefix("torch.")
    for choice in choices:
        if word == str(choice).lower():
            return choice
    listed = ", ".join(map(str, choices))
    raise ValueError(f"must be one of {listed}" if len(choices) > 1 else f"must be {listed}")


def as_items(value: Any) -> Sequence[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    # vLLM takes some lists as JSON: --allowed-origins '["*"]'.
    if len(items) == 1 and isinstance(items[0], str) and items[0].lstrip().startswith("["):
        items = _load_json(items[0], 'must be a list of values, or a JSON list such as ["a", "b"]')
    if len(items) > MAX_ITEMS:
        raise ValueError(f"must be a list of at most {MAX_ITEMS:,} values")
    return items


def _split_unit(value: Any, expected: str) -> tuple[Fraction, str]:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError(expected)
    if isinstance(value, int):
        return Fraction(_bounded(value)), ""
    match = _NUMBER_AND_UNIT.fullmatch(re.sub(r"(?<=\d)_(?=\d)", "", str(value).strip()))
    if match is None:
        raise ValueError(expected)
    return Fraction(match[1]), match[2]


def _bounded(number: int) -> int:
    if abs(number) > INT64_MAX:  # what the engine's messages can carry
        raise ValueError("must be a number that fits in 64 bits")
    return number


def _load_json(text: str, expected: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{expected} ({error.msg} at character {error.pos + 1})") from None
    except RecursionError:
        raise ValueError(f"must be nested at most {MAX_DEPTH} deep") from None


def _plain_copy(value: Any, depth: int, counter: Iterator[int]) -> Any:
    """`counter` numbers all the values of the outermost one."""
    if depth > MAX_DEPTH:
        raise ValueError(f"must be nested at most {MAX_DEPTH} deep")
    if next(counter) > MAX_ITEMS:
        raise ValueError(f"must be JSON of at most {MAX_ITEMS:,} values")
    match value:
        case None | bool():
            return value
        case str():
            return parse_text(value)
        case numbers.Integral():
            return _bounded(int(value))
        case numbers.Real() if math.isfinite(value):
            return float(value)
        case list() | tuple():
            return [_plain_copy(item, depth + 1, counter) for item in value]
        case Mapping():
            copies = (_plain_copy(item, depth + 1, counter) for item in value.values())
            return dict(zip(map(parse_text, map(str, value)), copies, strict=True))
    raise ValueError("must be JSON: objects, lists, text, finite numbers, booleans and null")
