"""What a route's protocol decides outside its handler: the form of errors and of streams."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from ebbtide.server.errors import HttpError
from ebbtide.server.framing import Framing
from ebbtide.server.openai.replies import ErrorReply


@dataclass(frozen=True)
class WireProtocol:
    error_shape: type[Struct]
    error_reply: Callable[[HttpError], Struct]
    framing: Framing  # all its streams share it, so it has no state
    request_id_header: str = "x-request-id"  # where its clients look; that one is always sent


OPENAI = WireProtocol(ErrorReply, HttpError.to_reply, Framing())
