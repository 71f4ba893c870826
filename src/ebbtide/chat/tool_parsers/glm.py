"""GLM: the name, and then a pair of tags for each key and each value.

<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>

Up to GLM-4.6, the name, each key and each value end their lines.
"""

import re
from collections.abc import Sequence

from ebbtide.chat.readers.tagged import Tags, copy_arguments, written_arguments
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting
from ebbtide.chat.tool_parsers.arguments import ArgumentSyntax
from ebbtide.chat.tool_parsers.base import Call, CallWriter, Term, ToolParser
from ebbtide.chat.tool_parsers.hermes import CLOSE, OPEN

_TAGS = Tags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", CLOSE)
_NAME = re.compile(r"[^<\n]*")
_ON_TWO_LINES = re.compile(r"</arg_key>(\n|\\n)<arg_value>")


class Glm(ToolParser):
    opening = OPEN
    triggers = (OPEN,)
    markers = (OPEN, *_TAGS)
    call_in_thinking = OPEN
    turn_ends = ("<|user|>", "<|observation|>")
    syntax: ArgumentSyntax

    def __init__(self, gap: str = "") -> None:
        self._gap = gap
        self.syntax = _TAGS.syntax(gap)

    def is_taught_by(self, template: str) -> bool:
        has_gap = _ON_TWO_LINES.search(template) is not None
        return OPEN in template and _TAGS.before_key in template and has_gap == bool(self._gap)

    def read(self, scanner: Scanner, calls: CallWriter) -> Waiting[None]:
        yield from scanner.accept(OPEN)
        yield from scanner.skip_space()
        name = (yield from scanner.run(_NAME)).strip()
        yield from scanner.skip_space()
        if name.startswith("{") or not (yield from scanner.is_at_any((_TAGS.before_key, CLOSE))):
            raise MalformedError
        calls.start(name)
        yield from copy_arguments(scanner, calls.write, _TAGS, calls.types_of(name))

    def write(self, calls: Sequence[Call]) -> str:
        return self._gap.join(
            f"{OPEN}{call.name}{self._gap}{written_arguments(call.arguments, self.syntax)}{CLOSE}"
            for call in calls
        )

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        return f"call ({term(self._gap + OPEN)} call)*" if allows_many else "call"

    def call_rule(self, term: Term, name: str, arguments: str) -> str:
        return f"{term(name + self._gap)} {arguments} {term(CLOSE)}"

    def call_starts(self, name: str) -> tuple[str, ...]:
        return (f"{OPEN}{name}{self._gap or '<'}",)
