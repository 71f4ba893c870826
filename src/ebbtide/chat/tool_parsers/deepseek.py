"""DeepSeek: all calls between one pair of markers, and each between a pair of its own.

V3.1 writes a name, a separator and a JSON object. V3 and R1 write `function`, the separator, the
name, and the object as a block of Markdown.
"""

import re
from collections.abc import Collection, Sequence

from ebbtide.chat.readers.json_values import copy_json
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting
from ebbtide.chat.tool_parsers.base import Call, CallWriter, Term, ToolParser


def _marker(words: str) -> str:
    """With full-width bars, and SentencePiece's sign for a space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_OPEN_ALL, _CLOSE_ALL = _marker("tool calls begin"), _marker("tool calls end")
_OPEN, _CLOSE = _marker("tool call begin"), _marker("tool call end")
_SEPARATOR = _marker("tool sep")
_FENCE = "```"
_NAME = re.compile(r"[^<{`\n]*")


class DeepSeekV31(ToolParser):
    """Reads both forms, and writes the newer."""

    opening = _OPEN_ALL
    triggers = (_OPEN_ALL, _OPEN)
    markers = (_OPEN_ALL, _CLOSE_ALL, _OPEN, _CLOSE, _SEPARATOR)
    leaves_history_to_template = True
    _around_name = (_OPEN, _SEPARATOR)
    _after_arguments = _CLOSE
    _between_calls = ""

    def is_taught_by(self, template: str) -> bool:
        return _OPEN in template and f"{_FENCE}json" not in template

    def is_known_to(self, added_tokens: Collection[str]) -> bool:
        """The Qwens and Llamas that were distilled from R1 got its tokens for turns alone."""
        return _OPEN in added_tokens or _marker("User") not in added_tokens

    def can_name(self, name: str) -> bool:
        return name == name.strip() and bool(_NAME.fullmatch(name))

    def read(self, scanner: Scanner, calls: CallWriter) -> Waiting[None]:
        yield from scanner.accept(_OPEN_ALL)
        yield from scanner.skip_space()
        while True:
            yield from _read_call(scanner, calls)
            calls.close()
            yield from scanner.skip_space()
            if not (yield from scanner.is_at(_OPEN)):
                yield from scanner.accept_closing(_CLOSE_ALL)
                return

    def write(self, calls: Sequence[Call]) -> str:
        written = (
            call.name.join(self._around_name) + call.arguments + self._after_arguments
            for call in calls
        )
        return f"{_OPEN_ALL}{self._between_calls.join(written)}{_CLOSE_ALL}"

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        more = f"({term(self._between_calls)} call)*" if allows_many else ""
        return f"call {more} {term(_CLOSE_ALL)}"

    def call_rule(self, term: Term, name: str, arguments: str) -> str:
        return f"{term(name.join(self._around_name))} {arguments} {term(self._after_arguments)}"


class DeepSeekV3(DeepSeekV31):
    """Reads both forms, and writes the older."""

    _around_name = (f"{_OPEN}function{_SEPARATOR}", f"\n{_FENCE}json\n")
    _after_arguments = f"\n{_FENCE}{_CLOSE}"
    _between_calls = "\n"

    def is_taught_by(self, template: str) -> bool:
        return _OPEN in template and f"{_FENCE}json" in template


def _read_call(scanner: Scanner, calls: CallWriter) -> Waiting[None]:
    yield from scanner.expect(_OPEN)
    name = (yield from scanner.run(_NAME)).strip()
    yield from scanner.expect(_SEPARATOR)
    if name == "function":
        name = (yield from scanner.run(_NAME)).strip() or name
        if not (yield from scanner.peek()):  # the name may be cut short
            raise MalformedError
    calls.start(name)
    yield from scanner.skip_space()
    is_fenced = yield from scanner.accept(_FENCE)
    yield from scanner.accept("json")
    yield from scanner.skip_space()
    if not (yield from scanner.is_at("{")):
        raise MalformedError
    yield from copy_json(scanner, calls.write)
    yield from scanner.skip_space()
    if is_fenced:
        yield from scanner.accept_closing(_FENCE)
        yield from scanner.skip_space()
    if not (yield from scanner.accept_closing(_CLOSE)):
        raise MalformedError
