"""Checks of a request's single values. Each returns the value in its plain Python type."""

import math
import numbers
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, TypeGuard

from ebbtide.types.errors import InvalidRequestError

INT64_MAX = 2**63 - 1

_short = reprlib.Repr()
_short.maxstring = 120  # a tensor's name fits
_short.maxlevel = 2


def shown(value: object) -> str:
    """The value on one short line, for an error message."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a number of more than 38 digits"  # Python refuses to print the longest
    return " ".join(_short.repr(value).splitlines())


def refusal(name: str, wanted: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {wanted}, not {shown(value)}.", name)


def checked_integer(name: str, value: object, low: int, high: int = INT64_MAX) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise refusal(name, "an integer", value)
        value = int(value)
    if value < low:
        raise refusal(name, f"at least {low:,}", value)
    if value > high:
        raise refusal(name, f"at most {high:,}", value)
    return value


def checked_number(name: str, value: object, low: float, high: float) -> float:
    if type(value) is float:
        number = value
    elif isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise refusal(name, "a number", value)
    else:
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
    if not low <= number <= high:  # also true of NaN
        raise refusal(name, f"between {low:g} and {high:g}", value)
    return number


def checked_flag(name: str, value: object) -> bool:
    """Also takes 0 and 1, and NumPy's booleans."""
    plain = value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value
    if not isinstance(plain, int) or plain not in (0, 1):
        raise refusal(name, "true or false", value)
    return bool(plain)


def checked_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise refusal(name, "a string", value)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(
                f"{name} has a lone surrogate, U+{ord(value[error.start]):04X}, at character "
                f"{error.start:,}. Send valid Unicode.",
                name,
            ) from None
    return value


def is_list(value: object) -> TypeGuard[Collection[Any]]:
    """True of a list, tuple, set, range or array."""
    if isinstance(value, str | bytes | Mapping):
        return False
    return isinstance(value, Collection) and getattr(value, "ndim", 1) != 0


def checked_list(name: str, value: object, max_items: int) -> list[object]:
    if not is_list(value):
        raise refusal(name, "a list", value)
    check_count(name, len(value), max_items)
    return list(value)


def checked_integers(name: str, value: object, max_items: int) -> list[int]:
    """Their range is the caller's to check."""
    items: list[Any] = checked_list(name, value, max_items)
    if {int}.issuperset(map(type, items)):
        return items
    for item in items:
        if isinstance(item, bool) or not isinstance(item, numbers.Integral):
            raise InvalidRequestError(
                f"{name} must be a list of integers, but it holds {shown(item)}.", name
            )
    return list(map(int, items))


def is_nested_deeper(value: dict[str, Any], levels: int) -> bool:
    """For parsed JSON. The object itself is the first level."""
    level: list[Any] = [value]
    for _ in range(levels):
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, (dict, list))
        ]
    return bool(level)


def check_count(name: str, count: int, max_items: int) -> None:
    if count > max_items:
        raise InvalidRequestError(
            f"{name} has {count:,} entries; the limit is {max_items:,}.", name
        )
