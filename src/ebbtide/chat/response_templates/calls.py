"""Reads one region of `tool_calls`. The usual shapes are handed on as they are written."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from ebbtide.chat.readers.delimited import DelimitedReader
from ebbtide.chat.readers.json_values import parse_json, read_items, spell_json
from ebbtide.chat.readers.literals import escaped, unquoted
from ebbtide.chat.readers.tagged import BareValue
from ebbtide.chat.reply_parser import Text
from ebbtide.chat.response_templates import values
from ebbtide.chat.response_templates.finder import Finder
from ebbtide.chat.response_templates.patterns import HOLE, MatchingTime, Pattern
from ebbtide.chat.response_templates.template import Content, Field
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting
from ebbtide.chat.tool_parsers.arguments import ALL_KINDS, ArgumentSyntax, ValueType
from ebbtide.chat.tool_parsers.base import CallWriter
from ebbtide.chat.tool_parsers.pythonic import read_call


class Shape(NamedTuple):
    """Where a call's parts are. What is None is known only at the region's end."""

    name_group: str | None = None  # of the opening, if the region's text is the arguments
    keys: tuple[str, str] | None = None  # of the name and the arguments, in each object of the text

    @classmethod
    def of(cls, field: Field) -> "Shape":
        name, arguments = (
            values.path_of(field.transform, "function", key) or () for key in ("name", "arguments")
        )
        if field.transforms_each:
            return cls(keys=(name[0], arguments[0])) if len(name) == len(arguments) == 1 else cls()
        if len(name) == len(arguments) == 2 and name[0] == arguments[0] == "content":
            return cls(keys=(name[1], arguments[1]))
        if arguments != ("content",) or len(name) != 1 or field.open is None:
            return cls()
        # A group of the same name in the closing marker would come first.
        is_final = field.close is None or name[0] not in field.close.groups
        return cls(name[0]) if name[0] in field.open.groups and is_final else cls()


class CallReader:
    """`scanner` gets the region's text alone. The last call is left open."""

    def __init__(self, field: Field, calls: CallWriter, time: MatchingTime, is_held: bool) -> None:
        self.scanner = Scanner()
        self.captures: dict[str, str] = {}  # the groups of its markers so far
        self.shows_its_end = False  # or else its text may be cut off and still parse
        self._field = field
        self._content = field.content
        self._calls = calls
        self._time = time
        self._is_held = is_held
        self._json = DelimitedReader(self.scanner, field.content.quotes)

    def read(self) -> Waiting[None]:
        """Raises `MalformedError`, or `TimeoutError`."""
        scanner, calls, content = self.scanner, self._calls, self._content
        name_group, keys = Shape.of(self._field)
        name = self.captures.get(name_group or "", "").strip()
        if name_group is not None:
            calls.start(name)
        self.shows_its_end = content.kind in ("json", "python-call-list")
        if content.kind == "python-call-list":
            yield from scanner.skip_space()
            yield from read_items(scanner, "[]", lambda _: read_call(scanner, calls))
        elif content.kind == "json" and name:
            yield from scanner.skip_space()
            yield from self._json.copy_object(calls.write, calls.types_of(name))
        elif content.kind == "json" and keys is not None:
            yield from scanner.skip_space()
            if self._field.transforms_each:
                yield from read_items(scanner, "[]", lambda _: self._read_object(*keys))
            else:
                yield from self._read_object(*keys)
        elif name and self._is_held and content.syntax is not None:
            return (yield from self._read_held_tags(name, content.syntax))
        elif name and content.around_value is not None and not content.merges_duplicates:
            return (yield from self._read_tags(name, *content.around_value))
        else:
            return (yield from self._read_whole(bool(name)))
        yield from scanner.skip_space()
        if (yield from scanner.peek()):
            raise MalformedError

    def _read_object(self, name_key: str, arguments_key: str) -> Waiting[None]:
        scanner, calls = self.scanner, self._calls
        calls.close()
        fields: dict[str, Any] = {}
        is_written = False

        def read_member(_: int) -> Waiting[None]:
            nonlocal is_written
            key = yield from self._json.read_key()
            yield from scanner.skip_space()
            is_due = key == arguments_key and calls.is_open and not is_written
            if is_due and (yield from scanner.is_at("{")):
                is_written = True
                types = calls.types_of(fields[name_key])
                return (yield from self._json.copy_object(calls.write, types))
            parts: list[str] = []
            yield from self._json.copy_value(parts.append)
            fields.setdefault(key, parse_json("".join(parts)))
            if key == name_key and not calls.is_open:
                calls.start(fields[key])

        yield from read_items(scanner, "{}", read_member)
        if not calls.is_open:
            raise MalformedError
        if not is_written:
            self._write_arguments(fields[name_key], fields.get(arguments_key))

    def _read_held_tags(self, name: str, syntax: ArgumentSyntax) -> Waiting[None]:
        """Exactly as the grammar meant them: patterns could take space that it has counted."""
        scanner, write = self.scanner, self._calls.write
        write("{")
        for index in itertools.count():
            if not (yield from scanner.peek()):
                return write("}")
            yield from scanner.expect(syntax.before_key)
            parts: list[str] = []
            yield from scanner.copy_until((syntax.after_key,), parts.append)
            yield from scanner.expect(syntax.after_key)
            write(f"{', ' if index else ''}{spell_json(''.join(parts))}: ")
            value = BareValue(write, self._calls.types_of(name).of("".join(parts)))
            yield from scanner.copy_until((syntax.after_value,), value.add)
            yield from scanner.expect(syntax.after_value)
            value.end()

    def _read_tags(self, name: str, before: Pattern, after: Pattern) -> Waiting[None]:
        finder, write = Finder(self.scanner, self._time), self._calls.write
        write("{")
        for index in itertools.count():
            between: list[str] = []
            found = yield from finder.copy_until([before], between.append)
            if found is None:
                # transformers passes over a tag that it cannot read, and so loses an argument.
                if before.example(key=HOLE).partition(HOLE)[0].strip() in "".join(between):
                    raise MalformedError
                return write("}")
            groups = found[1].groupdict()
            key = groups["key"] or ""
            write(f"{', ' if index else ''}{spell_json(key)}: ")
            yield from self._copy_value(finder, after, groups, self._calls.types_of(name).of(key))

    def _copy_value(
        self, finder: Finder, after: Pattern, groups: Mapping[str, str | None], kind: ValueType
    ) -> Waiting[None]:
        write, parser = self._calls.write, self._content.value_parser(groups)
        is_as_written = parser is None or parser.kind == "text"
        may_be_text = is_as_written or (parser is not None and parser.allows_text)
        is_typed_by_tag = self._content.deciding_group is not None
        if is_as_written if is_typed_by_tag else may_be_text and kind.kinds == {"string"}:
            return (yield from self._copy_string(finder, after, parser))
        parts: list[str] = []
        if not (yield from finder.copy_until([after], parts.append)):
            raise MalformedError
        parsed = values.parse("".join(parts), parser, self._time)
        write(spell_json(parsed) if is_typed_by_tag else _typed(parsed, kind))

    def _copy_string(self, finder: Finder, after: Pattern, parser: Content | None) -> Waiting[None]:
        """One in JSON's quotes is held back, if the parser would take those off."""
        write = self._calls.write
        held: list[str] = []
        is_first = parser is not None and parser.kind == "json"

        def add(piece: str) -> None:
            nonlocal is_first
            if held or (is_first and piece.lstrip().startswith('"')):
                held.append(piece)
            else:
                write(escaped(piece))
            is_first = False

        strips = parser is not None and parser.strips
        text = Text(add, keeps_leading_space=not strips)
        write('"')
        if not (yield from finder.copy_until([after], text.write)):
            raise MalformedError
        if not strips:
            add(text.take_space())
        write(f'{escaped(str(values.parse("".join(held), parser, self._time)))}"')

    def _read_whole(self, has_started: bool) -> Waiting[None]:
        parts: list[str] = []
        yield from self.scanner.pass_until((), parts.append)
        value = values.parse("".join(parts), self._content, self._time)
        value = values.transformed(value, self._field, self.captures)
        for call in value if isinstance(value, list) else [value]:
            function = call.get("function", call) if isinstance(call, dict) else None
            if not isinstance(function, dict):
                raise MalformedError
            if not has_started:
                self._calls.start(function.get("name"))
            self._write_arguments(function["name"], function.get("arguments"))

    def _write_arguments(self, name: str, given: object) -> None:
        arguments = parse_json(given or "{}") if isinstance(given, str) else given or {}
        if not isinstance(arguments, dict):
            raise MalformedError
        types = self._calls.types_of(name)
        members = (
            f"{spell_json(key)}: {_typed(value, types.of(key))}" for key, value in arguments.items()
        )
        self._calls.write(f"{{{', '.join(members)}}}")


def _typed(value: object, kind: ValueType) -> str:
    """Its JSON. A text becomes what it spells if the schema names that type."""
    if not isinstance(value, str) or kind.kinds == ALL_KINDS or value in kind.strings:
        return spell_json(value)
    return unquoted(value, kind.kinds - {"string"})
