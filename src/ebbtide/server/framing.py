"""Server-sent events, and what a stream has beside its content."""

from collections.abc import Iterable

from ebbtide.server.errors import HttpError
from ebbtide.server.json_pieces import json_parts

END_OF_EVENT = b"\n\n"


def event_parts(value: object, name: str = "") -> Iterable[bytes]:
    start = b"event: %b\ndata: " % name.encode() if name else b"data: "
    return json_parts(value, start, END_OF_EVENT)


class Framing:
    """That of OpenAI's completions and chats. Another protocol's is a subclass."""

    def keep_alive(self) -> bytes:
        """For a stream that has been silent. All earlier events are out, and this will follow."""
        return b": keep-alive" + END_OF_EVENT

    def failure(self, error: HttpError) -> bytes:
        """Ends a stream in place of `end`."""
        return b"".join(event_parts(error.to_reply())) + self.end()

    def end(self) -> bytes:
        return b"data: [DONE]" + END_OF_EVENT
