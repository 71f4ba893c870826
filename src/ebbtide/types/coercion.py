"""Reads a value as pydantic's lax mode does, which is what vLLM's clients are used to.

So "2" and 2.0 are the integer 2, and 1 and "yes" are true. Nothing is refused here: a value that
cannot be read comes back as it is, for the check that follows to name.
"""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import inspect

_TRUE = ("1", "on", "t", "true", "y", "yes")
_FALSE = ("0", "off", "f", "false", "n", "no")
_INTEGER = re.compile(r"([+-]?[0-9_]{1,64})(?:\.0+)?")


def coerced(value: Any, wanted: inspect.Type) -> Any:
    """`value` is parsed JSON. Lists and objects are read at any depth."""
    match wanted:
        case inspect.Metadata():
            return coerced(value, wanted.type)
        case inspect.UnionType():
            return _as_member(value, wanted.types)
        case inspect.BoolType():
            return as_bool(value)
        case inspect.IntType():
            return _as_int(value)
        case inspect.FloatType():
            return _as_float(value)
        case inspect.ListType() if isinstance(value, list):
            return [coerced(item, wanted.item_type) for item in value]
        case inspect.DictType() if isinstance(value, dict):
            return {key: coerced(item, wanted.value_type) for key, item in value.items()}
        case inspect.StructType() if isinstance(value, dict):
            given = (field for field in wanted.fields if field.name in value)
            return value | {field.name: coerced(value[field.name], field.type) for field in given}
    return value


def as_bool(value: object) -> object:
    if isinstance(value, str) and value.lower() in (*_TRUE, *_FALSE):
        return value.lower() in _TRUE
    if isinstance(value, int | float) and value in (0, 1):
        return bool(value)
    return value


def _as_member(value: Any, members: Sequence[inspect.Type]) -> Any:
    """Text stays text where it may: the prompt ["12"] is not a token id."""
    if isinstance(value, str) and any(isinstance(each, inspect.StrType) for each in members):
        return value
    for member in members:
        value = coerced(value, member)
    return value


def _as_int(value: object) -> object:
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if isinstance(value, str) and (digits := _INTEGER.fullmatch(value.strip())):
        try:
            return int(digits[1])
        except ValueError:  # an underscore that is not between digits
            return value
    return value


def _as_float(value: object) -> object:
    if isinstance(value, bool | str):
        try:
            return float(value)
        except ValueError:
            return value
    return value
