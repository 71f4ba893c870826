"""Qwen3-Coder, Qwen3.5 and others: a tag for each argument, in which a string stands bare.

<tool_call>
<function=add>
<parameter=a>
1
</parameter>
</function>
</tool_call>

Nothing is escaped. So a closing tag ends a value only if the call's next tag follows it.
"""

import functools
import re
from collections.abc import Collection, Sequence

from ebbtide.chat.readers.json_values import spell_json
from ebbtide.chat.readers.literals import WORD, copy_literal, escaped, scalar_json
from ebbtide.chat.readers.tagged import written_arguments
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting, Write
from ebbtide.chat.tool_parsers.arguments import ArgumentSyntax, ValueType, apparent_kind
from ebbtide.chat.tool_parsers.base import Call, CallWriter, Term, ToolParser
from ebbtide.chat.tool_parsers.hermes import CLOSE, OPEN
from ebbtide.types.errors import InvalidRequestError

_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_CALL = f"{OPEN}\n{_FUNCTION}"
_NAME = re.compile(r"[^<>\n]*")
_END_STEM = _END_PARAMETER.removesuffix(">")
_REST_OF_TAG = re.compile(r"[^<\s]*")
_SPACE = re.compile(r"[ \t\r\n]*")
# A grammar keeps out of a string all that `_copy_text` could take for its end.
_NOT_IN_TEXT = "|".join(
    (
        rf"(?s:.*){_END_PARAMETER}{_SPACE.pattern}({_PARAMETER}|{_END_FUNCTION}|{CLOSE})",
        rf"((?s:.*)\n)?({_PARAMETER}|{_END_PARAMETER}|{_END_FUNCTION})",
        rf"(?s:.*){OPEN}\n{_FUNCTION}",
    )
)


class QwenXml(ToolParser):
    opening = OPEN
    triggers = (OPEN, _FUNCTION)
    markers = (OPEN, CLOSE)
    call_in_thinking = _CALL
    syntax: ArgumentSyntax

    def __init__(self, has_python_words: bool = False) -> None:
        self.syntax = ArgumentSyntax(
            before_key=_PARAMETER,
            after_key=">\n",
            after_value=f"\n{_END_PARAMETER}\n",
            separator="",
            not_in_names="<>\n",
            not_in_text=_NOT_IN_TEXT,
            has_python_words=has_python_words,
        )

    def is_taught_by(self, template: str) -> bool:
        if not all(tag in template for tag in (OPEN, _FUNCTION, _PARAMETER)):
            return False
        return _writes_python_words(template) == self.syntax.has_python_words

    def read(self, scanner: Scanner, calls: CallWriter) -> Waiting[None]:
        is_bare = not (yield from scanner.accept(OPEN))  # Qwen3-Coder at times leaves it out
        while True:
            yield from scanner.skip_space()
            if (yield from scanner.is_at(_FUNCTION)):
                calls.close()
                yield from scanner.accept(_FUNCTION)
                yield from self._read_function(scanner, calls, is_bare)
            else:  # as the family's earlier models wrote it
                yield from self.read_objects(scanner, calls)
            yield from scanner.skip_space()
            if (yield from scanner.accept_closing(CLOSE)) or (yield from scanner.is_at(OPEN)):
                return
            if is_bare:
                return

    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(
            f"{_CALL}{name}>\n{written_arguments(arguments, self.syntax)}{_END_FUNCTION}\n{CLOSE}"
            for name, arguments in calls
        )

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        # LFM3 leaves a blank line between calls, and Nemotron ends the last one's line too.
        one = rf'"\n" call "\n" {term(CLOSE)}'
        more = rf'(("\n" | "\n\n") {term(OPEN)} {one})*' if allows_many else ""
        return rf'{one} {more} "\n"?'

    def call_rule(self, term: Term, name: str, arguments: str) -> str:
        start = f"{_FUNCTION}{name}>\n"
        return f"{term(start)} {arguments} {term(_END_FUNCTION)}"

    def call_starts(self, name: str) -> tuple[str, ...]:
        return (f"{_CALL}{name}>",)

    def _read_function(self, scanner: Scanner, calls: CallWriter, is_bare: bool) -> Waiting[None]:
        name = yield from _read_name(scanner, calls.names)
        if is_bare and name not in calls.names:
            raise MalformedError
        calls.start(name)
        calls.write("{")
        types = calls.types_of(name)
        unwritten = set(types.listed)
        separator = ""
        yield from scanner.skip_space()
        while (yield from scanner.accept(_PARAMETER)):
            key = yield from _read_name(scanner, types.listed)
            unwritten.discard(key)
            calls.write(f"{separator}{spell_json(key)}: ")
            separator = ", "
            yield from scanner.accept("\n")
            value = yield from self._begin_value(scanner, calls.write, types.of(key))
            has_ended = yield from _copy_text(scanner, value, unwritten, is_bare)
            value.end()
            if has_ended:
                break
        else:
            if not (yield from scanner.is_at(CLOSE)):
                yield from scanner.expect(_END_FUNCTION)
        calls.write("}")

    def _begin_value(
        self, scanner: Scanner, write: Write, value_type: ValueType
    ) -> Waiting["_Value"]:
        """Reads as much of the value as is a literal that its type allows."""
        kinds, start = value_type.kinds, scanner.place()
        literal = None
        if "string" not in kinds:
            yield from scanner.skip_space()
            if kinds & {"array", "object"} and (yield from scanner.is_at_any(("[", "{", "("))):
                yield from copy_literal(scanner, write)
                yield from scanner.skip_space()
                return _Value(write, None, literal="")
            literal = yield from _try_literal(scanner, is_scalar=True)
            yield from scanner.skip_space()
        elif len(kinds) > 1:
            is_scalar = not (yield from scanner.is_at_any(("[", "{")))
            first = yield from scanner.peek()
            if is_scalar or apparent_kind(first, False) in kinds:
                literal = yield from _try_literal(scanner, is_scalar)
            text = scanner.read_since(start)
            kind = apparent_kind(text, self.syntax.has_python_words)
            if kind == "string" or kind not in kinds or text in value_type.strings:
                literal = None
        return _Value(write, scanner.read_since(start), literal)


class _Value:
    """Writes `literal` if no more text follows it, and otherwise all the text, as a string.

    `text` is what has been read so far. None if that is written already, and nothing may follow.
    """

    def __init__(self, write: Write, text: str | None, literal: str | None) -> None:
        self._write = write
        self._literal = literal
        self._literal_text = text
        self._newline = ""  # held back, since the last one belongs to the closing tag
        if literal is None:
            write('"')
            self.add(text or "")

    @property
    def is_at_line_start(self) -> bool:
        if self._newline or self._literal is None:
            return bool(self._newline)
        return self._literal_text is None or self._literal_text.endswith("\n")

    def add(self, text: str) -> None:
        text = self._newline + text
        if self._literal is not None and text not in ("", "\n"):
            if self._literal_text is None:
                raise MalformedError
            self._write('"')
            self._literal, text = None, self._literal_text + text
        elif self._literal is not None:
            self._newline = text
            return
        self._newline = "\n" if text.endswith("\n") else ""
        self._write(escaped(text.removesuffix("\n")))

    def end(self) -> None:
        self._write('"' if self._literal is None else self._literal)


def _read_name(scanner: Scanner, known: Collection[str]) -> Waiting[str]:
    """Models at times leave the `>` out, which a known name at the end of its line makes up for."""
    name = (yield from scanner.run(_NAME)).strip()
    if name not in known or not (yield from scanner.is_at("\n")):
        yield from scanner.expect(">")
    return name


def _try_literal(scanner: Scanner, is_scalar: bool) -> Waiting[str | None]:
    """Its JSON. It stops at the end of the line, or outside a string, and so before any tag."""
    parts: list[str] = []
    try:
        if is_scalar:
            return scalar_json((yield from scanner.run(WORD)))
        yield from copy_literal(scanner, parts.append, spans_lines=False)
    except MalformedError:
        return None
    return "".join(parts)


def _copy_text(
    scanner: Scanner, value: _Value, unwritten: Collection[str], is_bare: bool
) -> Waiting[bool]:
    """Stops in front of the next tag that is the call's own, or is past `</function>` and true."""
    tags = (_END_STEM, _PARAMETER, _END_FUNCTION, _CALL)
    next_tags = [f"{_PARAMETER}{key}>" for key in unwritten]
    while (yield from scanner.pass_until(tags, value.add)):
        start = scanner.place()
        is_closed = yield from scanner.accept(_END_PARAMETER)
        if is_closed:
            yield from scanner.run(_SPACE)
            if (yield from scanner.is_at_any((_PARAMETER, CLOSE))):
                return False
        elif value.is_at_line_start and (yield from scanner.accept(_END_STEM)):
            # A closing tag that is misspelt, such as `</parameter1>`, counts as one forgotten.
            yield from scanner.run(_REST_OF_TAG)
            ends_line = yield from scanner.accept("\n")
            if not ends_line or not (yield from scanner.is_at_any((_END_FUNCTION, *next_tags))):
                value.add(scanner.read_since(start))
                continue
        if (is_closed or value.is_at_line_start) and (yield from scanner.accept(_END_FUNCTION)):
            yield from scanner.run(_SPACE)
            is_last = not (yield from scanner.peek())
            if is_bare or is_last or (yield from scanner.is_at_any((CLOSE, OPEN, _FUNCTION))):
                return True
        elif (yield from scanner.accept(_CALL)):  # the text quotes a whole call
            yield from scanner.pass_until((_END_FUNCTION,), lambda _: None)
            yield from scanner.accept(_END_FUNCTION)
        elif not is_closed:
            # The model may have forgotten the closing tag.
            if value.is_at_line_start and (yield from scanner.is_at_any(next_tags)):
                return False
            yield from scanner.take(1)
        value.add(scanner.read_since(start))
    raise MalformedError


@functools.lru_cache(maxsize=16)
def _writes_python_words(template: str) -> bool:
    """Templates that print a value with `string`, and not with `tojson`, teach True and None."""
    from ebbtide.chat.sandbox import render_template

    call = {"type": "function", "function": {"name": "f", "arguments": {"flag": True}}}
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    try:
        return "flag>\nTrue" in render_template(template, {"messages": messages})
    except InvalidRequestError:
        return False
