"""What a parser and a grammar must agree on, where a call's arguments are not one JSON object.

There `5` may be a number or a string, and only the tool's schema says which.
"""

import re
import sys
from collections.abc import Mapping
from typing import NamedTuple

# JSON Schema's names. Wherever "number" is one of a value's kinds, so is "integer".
ALL_KINDS = frozenset(("null", "boolean", "integer", "number", "string", "array", "object"))
JSON_WORDS = {"null": None, "true": True, "false": False}
PYTHON_WORDS = {"None": None, "True": True, "False": False}
INTEGER = r"-?(?:0|[1-9][0-9]*)"
NUMBER = rf"{INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"

_KINDS_OF_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_KINDS_OF_BRACKETS = {"[": "array", "{": "object"}


class ValueType(NamedTuple):
    """What one parameter may be."""

    kinds: frozenset[str]
    # The schema's constants that are strings and could be taken for another kind, such as "null".
    strings: frozenset[str] = frozenset()


ANY_VALUE = ValueType(ALL_KINDS)


class ParameterTypes(NamedTuple):
    """One tool's."""

    listed: Mapping[str, ValueType]
    others: ValueType

    def of(self, key: str) -> ValueType:
        return self.listed.get(key, self.others)

    @property
    def num_bytes(self) -> int:
        """Types without strings exist once, for all requests."""
        own = [each for each in (*self.listed.values(), self.others) if each.strings]
        parts = [part for each in own for part in (each, *each, *each.strings)]
        return sum(map(sys.getsizeof, (self, self.listed, *self.listed, *parts)))


ANY_PARAMETERS = ParameterTypes({}, ANY_VALUE)


class ArgumentSyntax(NamedTuple):
    """How a format writes its arguments. Without a `quote`, arrays and objects are JSON."""

    before_key: str
    after_key: str
    after_value: str
    separator: str
    not_in_names: str  # characters, for the names of tools and of parameters
    # If strings stand bare, a regex for the starts of those that would be cut short. Else empty.
    not_in_text: str
    has_python_words: bool  # the model writes True, False and None
    # What stands around a string, at any depth. Objects are then written as the arguments are,
    # and keys are sorted.
    quote: str = ""

    def can_write(self, name: str) -> bool:
        return bool(name) and name == name.strip() and set(name).isdisjoint(self.not_in_names)


def kind_of(value: object) -> str:
    return _KINDS_OF_TYPES[type(value)]


def apparent_kind(text: str, has_python_words: bool) -> str:
    """What a bare text looks like. Of an array or object, only the first character counts."""
    words = JSON_WORDS | PYTHON_WORDS if has_python_words else JSON_WORDS
    if text in words:
        return kind_of(words[text])
    if re.fullmatch(NUMBER, text):
        return "integer" if re.fullmatch(INTEGER, text) else "number"
    return _KINDS_OF_BRACKETS.get(text[:1], "string")
