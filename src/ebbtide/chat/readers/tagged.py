"""Reads arguments whose keys and values stand bare between tags, with no line breaks added.

Nothing is escaped. So a closing tag ends a value only if the call's next tag follows it.
"""

import contextlib
import itertools
import json
import re
from typing import NamedTuple

from ebbtide.chat.readers.json_values import spell_json
from ebbtide.chat.readers.literals import copy_literal, escaped, whole_literal
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting, Write
from ebbtide.chat.tool_parsers.arguments import (
    ArgumentSyntax,
    ParameterTypes,
    ValueType,
    apparent_kind,
)

# Both are bounded, since each is tried again whenever text is added.
_SCALAR_SO_FAR = re.compile(r"\s{0,64}[\w.+-]{0,400}\s{0,64}")
_BRACKET = re.compile(r"\s{0,64}([\[{])")


class Tags(NamedTuple):
    before_key: str
    after_key: str
    before_value: str  # empty if the key's tag opens the value too
    after_value: str
    end: str  # of the call

    def syntax(self, gap: str) -> ArgumentSyntax:
        """`gap` is what the model writes between two tags."""
        return ArgumentSyntax(
            before_key=self.before_key,
            after_key=self.after_key + (self.before_value and gap + self.before_value),
            after_value=self.after_value + gap,
            separator="",
            not_in_names=f"<>\n{self.after_key[0]}",
            not_in_text=f"(?s:.*){re.escape(self.after_value)}",
            has_python_words=False,
        )


class BareValue:
    """Takes a value's text. It is held back only while it may turn out not to be a string."""

    def __init__(self, write: Write, value_type: ValueType) -> None:
        self._write = write
        self._type = value_type
        self._held: list[str] | None = []
        self._is_container = False
        if value_type.kinds == {"string"}:
            self._begin_string("")

    def add(self, text: str) -> None:
        if self._held is None:
            return self._write(escaped(text))
        if text:
            self._held.append(text)
        if self._is_container:
            return
        start = "".join(self._held)
        bracket = _BRACKET.match(start)
        if bracket and apparent_kind(bracket[1], False) in self._type.kinds:
            self._is_container = True
        elif not _SCALAR_SO_FAR.fullmatch(start):
            self._begin_string(start)

    def end(self) -> None:
        if self._held is None:
            return self._write('"')
        text, kinds = "".join(self._held), self._type.kinds
        kind = apparent_kind(text, has_python_words=False)
        literal = None
        if "string" not in kinds:
            literal = whole_literal(text.strip())
        elif kind != "string" and kind in kinds and text not in self._type.strings:
            literal = whole_literal(text)
        self._write(literal or spell_json(text))

    def _begin_string(self, text: str) -> None:
        self._held = None
        self._write(f'"{escaped(text)}')


def copy_arguments(
    scanner: Scanner, write: Write, tags: Tags, types: ParameterTypes
) -> Waiting[None]:
    """Passes the call's end too. Without it, more arguments may have been due."""
    write("{")
    for index in itertools.count():
        yield from scanner.skip_space()
        if (yield from scanner.accept(tags.end)):
            return write("}")
        yield from scanner.expect(tags.before_key)
        parts: list[str] = []
        yield from scanner.pass_until((tags.after_key, tags.end), parts.append)
        yield from scanner.expect(tags.after_key)
        if tags.before_value:
            yield from scanner.skip_space()
            yield from scanner.expect(tags.before_value)
        key = "".join(parts)
        write(f"{', ' if index else ''}{spell_json(key)}: ")
        yield from _copy_value(scanner, write, tags, types.of(key))


def written_arguments(arguments: str, syntax: ArgumentSyntax) -> str:
    """A JSON object's members, as the model would write them."""
    parts = []
    for key, value in json.loads(arguments).items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        parts.append(f"{syntax.before_key}{key}{syntax.after_key}{text}{syntax.after_value}")
    return syntax.separator.join(parts)


def _try_container(scanner: Scanner, tags: Tags) -> Waiting[str]:
    """Its JSON. If the value turns out to be a string, that is empty, and nothing is passed."""
    start = scanner.place()
    parts: list[str] = []
    with contextlib.suppress(MalformedError):
        yield from copy_literal(scanner, parts.append)
        yield from scanner.expect(tags.after_value)
        yield from scanner.skip_space()
        if (yield from scanner.is_at_any((tags.before_key, tags.end))):
            return "".join(parts)
    scanner.go_back(start)
    return ""


def _copy_value(scanner: Scanner, write: Write, tags: Tags, value_type: ValueType) -> Waiting[None]:
    value = BareValue(write, value_type)
    containers = value_type.kinds & {"array", "object"}
    if "string" not in value_type.kinds:
        yield from scanner.skip_space()
        if (yield from scanner.is_at_any(("[", "{"))):  # within its quotes, a tag is only text
            yield from copy_literal(scanner, write)
            yield from scanner.skip_space()
            return (yield from scanner.expect(tags.after_value))
    may_be_container = apparent_kind((yield from scanner.peek()), False) in containers
    if may_be_container and (literal := (yield from _try_container(scanner, tags))):
        return write(literal)
    while (yield from scanner.pass_until((tags.after_value,), value.add)):
        yield from scanner.accept(tags.after_value)
        space = yield from scanner.skip_space()
        if (yield from scanner.is_at_any((tags.before_key, tags.end))):
            return value.end()
        if scanner.has_run_out:
            break
        value.add(tags.after_value + space)
    raise MalformedError
