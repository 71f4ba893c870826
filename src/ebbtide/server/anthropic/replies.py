"""The shapes of replies and errors, and what a stream has beside its content."""

from typing import Any, Literal

from msgspec import Struct

from ebbtide.server.errors import HttpError
from ebbtide.server.framing import Framing, event_parts
from ebbtide.server.protocol import WireProtocol

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


Block = TextBlock | ThinkingBlock | ToolUseBlock


class MessageUsage(Struct):
    input_tokens: int  # without those that were read from the cache
    cache_read_input_tokens: int
    output_tokens: int
    cache_creation_input_tokens: int = 0


class Message(Struct, tag="message"):
    id: str
    model: str
    content: list[Block]
    usage: MessageUsage
    stop_reason: str | None = None
    stop_sequence: str | None = None
    role: Literal["assistant"] = "assistant"


class TokenCount(Struct):
    input_tokens: int


class MessagesErrorDetail(Struct):
    type: str
    message: str


class MessagesError(Struct, tag="error"):
    error: MessagesErrorDetail


def event(name: str, **fields: object) -> bytes:
    return b"".join(event_parts({"type": name, **fields}, name))


def _error_reply(error: HttpError) -> MessagesError:
    kind = "api_error" if error.status >= 500 else "invalid_request_error"
    return MessagesError(MessagesErrorDetail(_ERROR_TYPES.get(error.status, kind), error.message))


class _Framing(Framing):
    def keep_alive(self) -> bytes:
        return event("ping")

    def failure(self, error: HttpError) -> bytes:
        return event("error", error=_error_reply(error).error)

    def end(self) -> bytes:
        return event("message_stop")


MESSAGES = WireProtocol(MessagesError, _error_reply, _Framing(), "request-id")
