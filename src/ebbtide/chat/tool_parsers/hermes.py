"""Hermes and Qwen: each call is a JSON object between its own pair of tags.

<tool_call>
{"name": "add", "arguments": {"a": 1}}
</tool_call>
"""

from collections.abc import Sequence

from ebbtide.chat.scanner import MalformedError, Scanner, Waiting
from ebbtide.chat.tool_parsers.base import Call, CallWriter, Term, ToolParser

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(ToolParser):
    opening = OPEN
    triggers = (OPEN,)
    markers = (OPEN, CLOSE)

    def is_taught_by(self, template: str) -> bool:
        # Other families put XML between the same tags.
        return OPEN in template and "<function=" not in template and "<arg_key>" not in template

    def read(self, scanner: Scanner, calls: CallWriter) -> Waiting[None]:
        yield from scanner.accept(OPEN)
        yield from scanner.skip_space()
        while True:
            yield from self.read_objects(scanner, calls)
            yield from scanner.skip_space()
            if (yield from scanner.is_at(OPEN)) or (yield from scanner.accept_closing(CLOSE)):
                return
            if not (yield from scanner.is_at("{")):
                raise MalformedError

    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(f"{OPEN}\n{self.write_object(call)}\n{CLOSE}" for call in calls)

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        one = rf'"\n" call "\n" {term(CLOSE)}'
        return rf'{one} ("\n" {term(OPEN)} {one})*' if allows_many else one
