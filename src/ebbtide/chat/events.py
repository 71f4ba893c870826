"""What a chat's reply is made of, in the order in which the model writes it.

A tool call begins with `ToolCallStart`, and ends before the next begins. If it ends with the whole
`ToolCall`, its `ToolCallArguments` join to a JSON object. If it ends with `ToolCallAbandoned`, they
join to the start of one, which lacks at least its last brace.
"""

from collections.abc import Iterable
from typing import TypeAlias

from msgspec import Struct

from ebbtide.outputs import ToolCall


class Content(Struct, frozen=True):
    text: str


class Reasoning(Struct, frozen=True):
    text: str


class ToolCallStart(Struct, frozen=True):
    id: str
    name: str


class ToolCallArguments(Struct, frozen=True):
    id: str
    text: str


class ToolCallAbandoned(Struct, frozen=True):
    id: str
    # What the model wrote, if it was cut off. The text of a broken call follows as `Content`.
    text: str = ""


ReplyEvent: TypeAlias = (
    Content | Reasoning | ToolCallStart | ToolCallArguments | ToolCall | ToolCallAbandoned
)


def joined(events: Iterable[ReplyEvent]) -> tuple[str, str, list[ToolCall]]:
    """The reasoning, the content and the calls that are whole. The text of others is content."""
    reasoning, content, calls = "", "", []
    for event in events:
        if isinstance(event, Content | ToolCallAbandoned):
            content += event.text
        elif isinstance(event, Reasoning):
            reasoning += event.text
        elif isinstance(event, ToolCall):
            calls.append(event)
    return reasoning, content, calls
