"""What a chat's reply is made of, in the order in which the model writes it.

A tool call begins with `ToolCallStart`, and its `ToolCallArguments` join to a JSON object. It ends
with the whole `ToolCall`; or, if it is broken or cut off, with `ToolCallAbandoned` and then its
text as `Content`. Calls that share one pair of markers end together.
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


ReplyEvent: TypeAlias = (
    Content | Reasoning | ToolCallStart | ToolCallArguments | ToolCall | ToolCallAbandoned
)


def joined(events: Iterable[ReplyEvent]) -> tuple[str, str, list[ToolCall]]:
    """The reasoning, the content and the calls that are whole."""
    reasoning, content, calls = "", "", []
    for event in events:
        if isinstance(event, Content):
            content += event.text
        elif isinstance(event, Reasoning):
            reasoning += event.text
        elif isinstance(event, ToolCall):
            calls.append(event)
    return reasoning, content, calls
