"""Granite 3: all calls are one JSON array after a marker. Later models write as Hermes does.

<|tool_call|>[{"name": "add", "arguments": {"a": 1}}]
"""

from collections.abc import Sequence

from ebbtide.chat.messages import Message
from ebbtide.chat.tool_parsers.base import Call, Term, ToolParser
from ebbtide.chat.tool_parsers.hermes import OPEN
from ebbtide.chat.tool_parsers.prompt import with_own_calls

_CALLS = "<|tool_call|>"


class Granite(ToolParser):
    opening = _CALLS
    triggers = (_CALLS, OPEN)  # Granite 3.1 writes the second
    markers = triggers

    def is_taught_by(self, template: str) -> bool:
        return _CALLS in template and "<|start_of_role|>" in template

    def write(self, calls: Sequence[Call]) -> str:
        return f"{_CALLS}[{', '.join(map(self.write_object, calls))}]"

    def calls_rule(self, term: Term, allows_many: bool) -> str:
        return '"[" call (", " call)* "]"' if allows_many else '"[" call "]"'

    def repair(self, conversation: list[Message]) -> list[Message]:
        """Its templates take calls as the assistant's text, and results in their own role."""
        return [with_own_calls(message, self) for message in conversation]
