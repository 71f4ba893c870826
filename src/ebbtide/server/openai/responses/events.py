"""Numbers the events of a response's stream, keeps it alive, and ends it if it fails."""

import itertools
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from ebbtide.server.errors import HttpError
from ebbtide.server.framing import Framing, event_parts
from ebbtide.server.openai.responses.replies import Response, ResponseError

Event = dict[str, Any]


def new_event(name: str, **fields: Any) -> Event:
    return {"type": f"response.{name}", **fields}


def _error_event(error: HttpError) -> Event:
    """OpenAI's schema has the fields at the top, and its package raises if they are in `error`."""
    detail = error.to_reply().error
    fields = {"code": detail.code, "message": detail.message, "param": detail.param}
    return {"type": "error", **fields, "error": detail}


class AnyResponseFraming(Framing):
    """For whoever must end a stream without knowing its response, as the replicas' front must."""

    def failure(self, error: HttpError) -> bytes:
        return b"".join(event_parts(_error_event(error) | {"sequence_number": 0}, "error"))

    def end(self) -> bytes:
        return b""


class ResponseFraming(AnyResponseFraming):
    """One stream's. `brief` is its response without what is long: instructions, tools, output."""

    def __init__(self, brief: Response) -> None:
        self._brief = brief
        self._numbers = itertools.count()

    def parts(self, events: Iterable[Event]) -> Iterable[bytes]:
        for event in events:
            event["sequence_number"] = next(self._numbers)
            yield from event_parts(event, event["type"])

    def keep_alive(self) -> bytes:
        """Codex counts only events as signs of life, and not comments."""
        return b"".join(self.parts([new_event("in_progress", response=self._brief)]))

    def failure(self, error: HttpError) -> bytes:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        if error.status == 429:
            code = "rate_limit_exceeded"
        elif error.code == "context_length_exceeded":  # not in OpenAI's schema, but it sends it
            code = error.code
        cause = ResponseError(code, error.message)
        failed = replace(self._brief, status="failed", error=cause, store=False)
        return b"".join(self.parts([_error_event(error), new_event("failed", response=failed)]))
