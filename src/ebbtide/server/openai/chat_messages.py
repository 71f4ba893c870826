"""Makes the message of each choice of a chat, or its deltas, out of the choice's text."""

from msgspec import UNSET

from ebbtide.chat.reply_parser import ReplyForm, ReplyParser
from ebbtide.outputs import ToolCall
from ebbtide.server.openai import replies


class MessageMaker:
    """For replies that are all content."""

    def message(self, index: int, role: str, text: str) -> replies.ChatMessage:
        return replies.ChatMessage(role, text)

    def delta(self, index: int, text: str, is_last: bool) -> replies.ChatDelta:
        return replies.ChatDelta(content=text)

    def finish_reason(self, index: int, reason: str | None) -> str | None:
        """Comes after the choice's text."""
        return reason


class ReadingMessageMaker(MessageMaker):
    """For replies that may hold reasoning or tool calls."""

    def __init__(self, form: ReplyForm, includes_reasoning: bool) -> None:
        self._form = form
        self._includes_reasoning = includes_reasoning
        self._readers: dict[int, ReplyParser] = {}

    def message(self, index: int, role: str, text: str) -> replies.ChatMessage:
        delta = self.delta(index, text, is_last=True)
        for call in delta.tool_calls or ():
            call.index = UNSET
        content = delta.content or ""
        return replies.ChatMessage(
            role,
            None if delta.tool_calls and not content else content,
            reasoning=delta.reasoning,
            tool_calls=delta.tool_calls,
        )

    def delta(self, index: int, text: str, is_last: bool) -> replies.ChatDelta:
        reader = self._readers.get(index)
        if reader is None:
            reader = self._readers[index] = ReplyParser(self._form)
        first_call = reader.num_calls
        parts = reader.read(text, is_last)
        calls = [_written(call, place) for place, call in enumerate(parts.tool_calls, first_call)]
        # Clients that join deltas arrive at a null content only if no delta had any.
        has_content = parts.content or (is_last and not reader.num_calls)
        return replies.ChatDelta(
            content=parts.content if has_content else UNSET,
            reasoning=parts.reasoning if parts.reasoning and self._includes_reasoning else UNSET,
            tool_calls=calls or UNSET,
        )

    def finish_reason(self, index: int, reason: str | None) -> str | None:
        num_calls = 0 if reason is None else self._readers.pop(index).num_calls
        return "tool_calls" if reason == "stop" and num_calls else reason


def _written(call: ToolCall, place: int) -> replies.ToolCall:
    return replies.ToolCall(call.id, replies.FunctionCall(call.name, call.arguments), place)
