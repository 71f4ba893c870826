"""Checks a `response_template`, and keeps the parts of it that a chat's reply has a place for.

A template divides a reply into regions. Each field has markers that open and close one, and says
how its text is parsed. One field may have no opening, and gets the text between the others.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

from ebbtide.chat.messages import MAX_NESTING, REASONING_KEYS
from ebbtide.chat.readers.delimited import Quotes
from ebbtide.chat.response_templates.patterns import HOLE, Pattern
from ebbtide.chat.tool_parsers.arguments import ArgumentSyntax
from ebbtide.types.checks import is_nested_deeper, shown

MAX_FIELDS = 16
MAX_MARKERS = 16  # in one list

Role: TypeAlias = Literal["content", "reasoning", "calls", "other"]

_ROLES: dict[str, Role] = {"content": "content", "tool_calls": "calls"}
_ROLES |= dict.fromkeys(REASONING_KEYS, "reasoning")
_KEYS = {"version", "defaults", "fields", "start_anchor", "start_anchor_pattern"}
_FIELD_KEYS = {"open", "open_pattern", "close", "close_pattern", "content", "content_args"}
_FIELD_KEYS |= {"repeats", "join", "optional", "transform", "transform_each"}
_SCALARS = ("text", "int", "float", "bool")
_PARSERS = (*_SCALARS, "json", "xml-inline", "kv-lines", "python-call-list")
_LAZY_VALUE = re.compile(r"\(\?P?<value>(?:\.|\[\\s\\S\])\*\?\)")


class Content:
    """How a text becomes a value: one of transformers' content parsers, with its arguments."""

    def __init__(self, kind: object, arguments: object) -> None:
        if kind not in _PARSERS:
            raise ValueError(f"the content parser {shown(kind)} is not known")
        given = _object("content_args", arguments)
        self.kind = str(kind)
        self.strips = bool(given.get("strip", True))
        self.allows_text = bool(given.get("allow_non_json"))
        self.quotes = _quotes(given.get("string_delims", []))
        self.merges_duplicates = bool(given.get("merge_duplicates"))
        self.separators = _texts([given.get("line_sep", "\n"), given.get("kv_sep", ":")])
        self.tag = Pattern(given.get("tag_pattern")) if kind == "xml-inline" else None
        if self.tag is not None and "key" not in self.tag.groups:
            raise ValueError("a tag_pattern has no group named key")
        self.value = _value_parser(given.get("value_parser"))
        by = _object("value_parser_by", given.get("value_parser_by") or {})
        self.deciding_group = by.get("group")
        if by and not (self.tag and self.deciding_group in self.tag.groups):
            raise ValueError("value_parser_by names no group of the tag_pattern")
        parsers = _object("parsers", by.get("parsers", {}))
        if len(parsers) > MAX_MARKERS:
            raise ValueError(f"value_parser_by has more than {MAX_MARKERS} parsers")
        self.values_by_group = {key: _value_parser(each) for key, each in parsers.items()}
        self.around_value = None if self.tag is None else _around_value(self.tag)

    @cached_property
    def syntax(self) -> ArgumentSyntax | None:
        """How a grammar writes its tags, if it can."""
        if self.around_value is None or self.deciding_group or self.merges_duplicates:
            return None
        before, after = self.around_value
        before_key, _, after_key = before.example(key=HOLE).partition(HOLE)
        end = after.example()
        return ArgumentSyntax(
            before_key=before_key,
            after_key=after_key,
            after_value=end,
            separator="",
            not_in_names=f"<>\n{after_key[:1]}",
            not_in_text=f"(?s:.*){re.escape(end)}",
            has_python_words=False,
        )

    def value_parser(self, groups: Mapping[str, str | None]) -> "Content | None":
        """For a tag with these groups."""
        return self.values_by_group.get(groups.get(self.deciding_group or "") or "", self.value)


@dataclass(frozen=True)
class Field:
    name: str
    role: Role
    open: Pattern | None
    close: Pattern | None
    content: Content
    separator: str  # between its regions' texts
    transform: Any
    transforms_each: bool


@dataclass(frozen=True)
class ResponseTemplate:
    anchor: Pattern  # after the last in a prompt, the reply's turn begins
    fields: tuple[Field, ...]

    def field(self, role: Role) -> Field | None:
        return next((each for each in self.fields if each.role == role), None)


def read_response_template(given: object) -> ResponseTemplate:
    """Raises ValueError."""
    template = _object("it", given, _KEYS)
    if is_nested_deeper(template, MAX_NESTING // 4):
        raise ValueError("it is nested too deeply")
    if template.get("version", 1) != 1:
        raise ValueError(f"its version is {shown(template['version'])}, and only 1 is known")
    listed = _object("fields", template.get("fields"))
    if not 1 <= len(listed) <= MAX_FIELDS:
        raise ValueError(f"it must have 1 to {MAX_FIELDS} fields")
    fields = tuple(_field(name, each) for name, each in listed.items())
    if sum(field.open is None for field in fields) > 1:
        raise ValueError("more than one field has no opening")
    if "content" not in listed:
        if any(field.open is None for field in fields):
            raise ValueError("it has no field named content")
        fields += (_field("content", {}),)  # or the answer would be lost
    anchor = _marker(template, "start_anchor")
    if anchor is None:
        raise ValueError("it has no start_anchor")
    return ResponseTemplate(anchor, fields)


def _field(name: str, given: object) -> Field:
    field = _object(f"the field {shown(name)}", given, _FIELD_KEYS)
    role = _ROLES.get(name, "other")
    content = Content(field.get("content", "text"), field.get("content_args", {}))
    opening = _marker(field, "open")
    if role == "calls" and opening is None:
        raise ValueError("tool_calls has no opening")
    separator = field.get("join")
    return Field(
        name,
        role,
        opening,
        _marker(field, "close"),
        content,
        separator if isinstance(separator, str) else "\n",
        field.get("transform"),
        bool(field.get("transform_each")),
    )


def _marker(fields: Mapping[str, Any], key: str) -> Pattern | None:
    if key in fields and f"{key}_pattern" in fields:
        raise ValueError(f"it has both {key} and {key}_pattern")
    if key in fields:
        given = fields[key]
        return Pattern.of_literals(_texts([given] if isinstance(given, str) else given))
    return Pattern(fields[f"{key}_pattern"]) if f"{key}_pattern" in fields else None


def _around_value(tag: Pattern) -> tuple[Pattern, Pattern] | None:
    """What stands before and after a value, if the two can be found one after the other."""
    parts = _LAZY_VALUE.split(tag.source)
    if len(parts) != 2 or re.search(r"\\\d|\(\?P=|\\g<|\(\?[a-z]+\)", tag.source):
        return None
    try:
        before, after = map(Pattern, parts)
    except ValueError:  # the value is within another group
        return None
    is_split = "key" in before.groups and not after.groups
    is_split = is_split and not (before.has_alternatives or after.has_alternatives)
    return (before, after) if is_split and after.example() else None


def _value_parser(given: object) -> Content | None:
    if given is None:
        return None
    parser = _object("a value_parser", given)
    return Content(parser.get("name", "text"), parser.get("args", {}))


def _quotes(given: object) -> Quotes:
    pairs = list(map(_texts, given)) if isinstance(given, list) else [[]]
    if len(pairs) > MAX_MARKERS or any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"string_delims must be at most {MAX_MARKERS} pairs")
    return tuple((opening, closing) for opening, closing in pairs)


def _texts(given: object) -> list[str]:
    is_list = isinstance(given, list) and 1 <= len(given) <= MAX_MARKERS
    texts = list(given) if isinstance(given, list) and is_list else [""]
    if not all(isinstance(each, str) and 1 <= len(each) <= 256 for each in texts):
        raise ValueError(f"{shown(given)} is not 1 to {MAX_MARKERS} texts of 1 to 256 characters")
    return texts


def _object(name: str, given: object, keys: set[str] | None = None) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError(f"{name} is not an object")
    if keys is not None and (unknown := given.keys() - keys):
        raise ValueError(f"{name} has the key {shown(min(unknown))}, which is not known")
    return given
