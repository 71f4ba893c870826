"""Makes a chat choice's deltas of its events. A whole reply is one such delta."""

from msgspec import UNSET

from ebbtide.chat.events import (
    Content,
    Reasoning,
    ReplyEvent,
    ToolCallAbandoned,
    ToolCallArguments,
    ToolCallStart,
)
from ebbtide.server.openai.replies import (
    ChatDelta,
    FunctionCall,
    FunctionDelta,
    MessageToolCall,
    ToolCallDelta,
)


class DeltaMaker:
    """For the choices of one request. A call that has begun stays, even if it is abandoned."""

    def __init__(self, includes_reasoning: bool) -> None:
        self._includes_reasoning = includes_reasoning
        self._num_calls: dict[int, int] = {}  # of each open choice that has begun any
        self._with_abandoned: set[int] = set()

    def has_calls(self, index: int) -> bool:
        return index in self._num_calls

    def delta(self, index: int, events: list[ReplyEvent]) -> ChatDelta:
        content: list[str] = []
        reasoning: list[str] = []
        calls: list[ToolCallDelta] = []
        for event in events:
            match event:
                case Content():
                    content.append(event.text)
                case Reasoning() if self._includes_reasoning:
                    reasoning.append(event.text)
                case ToolCallStart():
                    place = self._num_calls.get(index, 0)
                    self._num_calls[index] = place + 1
                    named = FunctionDelta(name=event.name)
                    calls.append(
                        ToolCallDelta(index=place, id=event.id, type="function", function=named)
                    )
                case ToolCallArguments():
                    if not calls:
                        place = self._num_calls[index] - 1
                        calls.append(ToolCallDelta(index=place, function=FunctionDelta()))
                    calls[-1].function.arguments += event.text
                case ToolCallAbandoned():
                    self._with_abandoned.add(index)
        return ChatDelta(
            content="".join(content) or UNSET,
            reasoning="".join(reasoning) or UNSET,
            tool_calls=calls or UNSET,
        )

    def finish(self, index: int, reason: str) -> str:
        """The choice's `finish_reason`, which is "tool_calls" only if all of them are whole."""
        are_whole = self._num_calls.pop(index, 0) and index not in self._with_abandoned
        self._with_abandoned.discard(index)
        return "tool_calls" if are_whole and reason == "stop" else reason


def message_call(call: ToolCallDelta) -> MessageToolCall:
    """Of a delta that has all of its call."""
    function = call.function
    return MessageToolCall(call.id or "", FunctionCall(function.name or "", function.arguments))
