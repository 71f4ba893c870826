"""One HTTP request and its reply, directly on ASGI: no layer lies between a chunk and uvicorn."""

import asyncio
import contextlib
import logging
import os
import string
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Protocol
from urllib.parse import parse_qs, quote

import msgspec
from starlette.types import Receive, Scope, Send

from ebbtide.config.server import ServerSettings
from ebbtide.server.errors import HttpError, http_error_for
from ebbtide.server.requests import MAX_REQUEST_ID_CHARACTERS
from ebbtide.types.errors import EbbtideError

MIN_UPLOAD_BYTES_PER_SECOND = 1024  # on average, once the client's timeout has passed
_SLICE_BYTES = 64 * 1024
_END_OF_EVENTS = b"data: [DONE]\n\n"
_EVENT_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would gather the chunks
}

logger = logging.getLogger(__name__)


def event(value: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


class Peer(Protocol):
    """The way to the client: a `Connection`, or what stands for one behind a relay."""

    is_lost: bool
    on_lost: Callable[[], None] | None

    def is_keeping_up(self) -> bool: ...

    def write_chunk(self, data: bytes) -> None: ...


class BodyCharge(Protocol):
    async def hold(self, num_bytes: int, /) -> None:
        """Counts so much more of a body, or raises if there is no room for it."""


class Exchange:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, settings: ServerSettings
    ) -> None:
        self.scope = scope
        self.path_fields: dict[str, str] = {}  # by their names in the route
        self.arrival = time.monotonic()
        self.connection: Peer = scope["state"]["connection"]
        self._receive = receive
        self._send = send
        self._settings = settings
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        given_id = self.header("x-request-id")
        self.has_own_id = bool(given_id)
        self.request_id = given_id[:MAX_REQUEST_ID_CHARACTERS] or os.urandom(16).hex()
        self._started = False
        self._is_stream = False
        self._last_write = self.arrival

    def header(self, name: str) -> str:
        """Empty if it is absent."""
        return self._headers.get(name.encode(), b"").decode(errors="replace")

    def query(self, name: str) -> list[str]:
        return parse_qs(self.scope["query_string"].decode(errors="replace")).get(name, [])

    async def answer_with(self, handler: Callable[["Exchange"], Awaitable[None]]) -> None:
        """Runs the handler until it ends or the client leaves, and reports its errors."""
        connection = self.connection
        if connection.is_lost:
            return
        # A deadline that is moved to now is a cancellation which this block then takes back.
        presence = asyncio.timeout(None)
        leave = connection.on_lost = lambda: presence.reschedule(0)
        try:
            async with presence:
                await self._run(handler)
        except TimeoutError:
            pass
        finally:
            if connection.on_lost is leave:
                connection.on_lost = None

    async def read_body(self, ticket: BodyCharge) -> bytes:
        """Charges the body to the ticket as it arrives."""
        if (encoding := self.header("content-encoding")) not in ("", "identity"):
            raise HttpError(415, f"Content-Encoding {encoding[:40]!r} is not supported.")
        self._check_size(int(self.header("content-length") or 0))
        await ticket.hold(0)
        body = bytearray()
        patience = self._settings.client_timeout
        more = True
        while more:
            deadline = self.arrival + patience + len(body) / MIN_UPLOAD_BYTES_PER_SECOND
            try:
                async with asyncio.timeout(min(patience, deadline - time.monotonic())):
                    message = await self._receive()
            except TimeoutError:
                raise HttpError(
                    408,
                    f"the body stalled or came too slowly, after {len(body):,} bytes.",
                    headers={"connection": "close"},
                ) from None
            if message["type"] != "http.request":
                raise HttpError(400, "the client left before its body had arrived.")
            body += message["body"]
            self._check_size(len(body))
            await ticket.hold(len(message["body"]))
            more = message["more_body"]
        return bytes(body)

    async def reply(self, value: object, status: int = 200) -> None:
        await self.reply_bytes(msgspec.json.encode(value), status=status)

    async def reply_bytes(
        self,
        body: bytes,
        content_type: str = "application/json",
        status: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        own_headers = {"content-type": content_type, "content-length": str(len(body))}
        await self._start(status, {**own_headers, **(headers or {})})
        await self._write(body, more=False)

    @contextlib.asynccontextmanager
    async def event_stream(self) -> AsyncIterator[None]:
        """Keeps the stream alive during the block, and ends it afterwards.

        Headers go out with the first write, so an error before then still gets its own status.
        """
        keeper = None
        if self._settings.sse_keep_alive_interval:
            keeper = asyncio.create_task(self._keep_alive(self._settings.sse_keep_alive_interval))
        try:
            yield
        finally:
            if keeper is not None:
                keeper.cancel()
        await self.end_events(_END_OF_EVENTS)

    async def end_events(self, events: bytes) -> None:
        """Writes the last of a stream that has begun."""
        await self._write(events, more=False)

    async def write_events(self, events: bytes) -> None:
        """Waits while the client is behind. With no events, it sends only the headers."""
        if not self._started:
            self._is_stream = True
            await self._start(200, _EVENT_HEADERS)
        if events:
            await self._write(events, more=True)

    def write_events_now(self, events: bytes) -> None:
        """For a stream that has begun, and whose connection is keeping up."""
        if events:
            self.connection.write_chunk(events)
            self._last_write = time.monotonic()

    async def _keep_alive(self, interval: float) -> None:
        while True:
            silence = time.monotonic() - self._last_write
            if silence < interval:
                await asyncio.sleep(min(interval - silence, interval))
            else:
                await self.write_events(b": keep-alive\n\n")

    async def _run(self, handler: Callable[["Exchange"], Awaitable[None]]) -> None:
        try:
            await handler(self)
        except HttpError as error:
            await self._report(error)
        except EbbtideError as error:
            await self._report(http_error_for(error))
        except Exception as error:
            logger.exception("Request %r failed.", self.request_id)
            await self._report(
                HttpError(500, f"internal error ({type(error).__name__}); see the log.")
            )

    async def _report(self, error: HttpError) -> None:
        if self._is_stream:
            await self.end_events(event(error.to_reply()) + _END_OF_EVENTS)
        elif not self._started:
            body = msgspec.json.encode(error.to_reply())
            await self.reply_bytes(body, status=error.status, headers=error.headers)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self._started = True
        lines = [(name.encode(), value.encode()) for name, value in headers.items()]
        lines.append(
            (b"x-request-id", quote(self.request_id, string.punctuation + " ").strip().encode())
        )
        await self._send({"type": "http.response.start", "status": status, "headers": lines})

    async def _write(self, data: bytes, more: bool) -> None:
        """In slices, so that a large reply is charged until nearly all of it has left."""
        self._last_write = float("inf")  # no comment may come between the slices of an event
        start = 0
        while len(data) - start > _SLICE_BYTES:
            piece = data[start : start + _SLICE_BYTES]
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
            start += _SLICE_BYTES
        await self._send({"type": "http.response.body", "body": data[start:], "more_body": more})
        self._last_write = time.monotonic()

    def _check_size(self, size: int) -> None:
        limit = self._settings.max_body_bytes
        if size > limit:
            raise HttpError(
                413,
                f"the body is too large: {size:,} bytes, and the limit is {limit:,}. Send less, or "
                "raise --max-body-bytes.",
            )
