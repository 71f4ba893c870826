"""One HTTP request and its reply, directly on ASGI: no layer lies between a chunk and uvicorn."""

import asyncio
import contextlib
import itertools
import logging
import os
import string
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from urllib.parse import parse_qs, quote

import msgspec
from starlette.types import Message, Receive, Scope, Send

from ebbtide.config.server import ServerSettings
from ebbtide.server.errors import HttpError, http_error_for
from ebbtide.server.http.json_pieces import PIECE_BYTES, in_pieces, json_parts
from ebbtide.server.http.peer import Peer
from ebbtide.server.openai.requests import MAX_REQUEST_ID_CHARACTERS
from ebbtide.serving.memory.budget import Account, Spare
from ebbtide.types.errors import EbbtideError

MIN_UPLOAD_BYTES_PER_SECOND = 1024  # an upload may fall behind this by the client's timeout
_PROGRESS_BYTES = 256 * 1024  # an upload counts as waiting since it last passed a multiple of this
_EXCHANGE_BYTES = 6 * 1024  # its tasks, and the objects that write its reply
_WRITING_BYTES = 5 * PIECE_BYTES  # the piece that waits, the next, and the objects that make it
_END_OF_EVENT = b"\n\n"
_END_OF_EVENTS = b"data: [DONE]\n\n"
_EVENT_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would gather the chunks
}

logger = logging.getLogger(__name__)


def event(value: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


def event_parts(value: object) -> Iterator[bytes]:
    """`event` for a value that may have lazy parts."""
    return itertools.chain([b"data: "], json_parts(value), [_END_OF_EVENT])


class Exchange:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, settings: ServerSettings
    ) -> None:
        self.scope = scope
        self.path_fields: dict[str, str] = {}  # by their names in the route
        self.arrival = time.monotonic()
        self.connection: Peer = scope["state"]["connection"]
        self.account: Account = self.connection.budget.open()
        self._receive = receive
        self._send = send
        self._settings = settings
        given_id = self.header("x-request-id")
        self.has_own_id = bool(given_id)
        self.request_id = given_id[:MAX_REQUEST_ID_CHARACTERS] or os.urandom(16).hex()
        self._started = False
        self._is_stream = False
        self._is_writing = False  # a reply or an event has begun, and nothing may come between
        self._is_uploading = False
        self._last_write = self.arrival
        self._shed_for: HttpError | None = None

    def header(self, name: str) -> str:
        """The last of that name, or empty if there is none."""
        wanted = name.encode()
        values = (value for key, value in reversed(self.scope["headers"]) if key == wanted)
        return next(values, b"").decode(errors="replace")

    def query(self, name: str) -> list[str]:
        return parse_qs(self.scope["query_string"].decode(errors="replace")).get(name, [])

    async def answer_with(self, handler: Callable[["Exchange"], Awaitable[None]]) -> None:
        """Runs the handler until it ends, is shed or its client leaves, and reports its errors."""
        connection = self.connection
        if connection.is_lost:
            return
        # A deadline that is moved to now is a cancellation which this block then takes back.
        presence = asyncio.timeout(None)

        def interrupt() -> None:
            if not presence.expired():
                presence.reschedule(0)

        def shed(error: EbbtideError) -> None:
            self._shed_for = self._too_slow() if self._is_uploading else http_error_for(error)
            interrupt()

        connection.on_lost, self.account.on_shed = interrupt, shed
        try:
            async with presence:
                self.account.charge("exchange", _EXCHANGE_BYTES)
                failure = await self._run(handler)
        except TimeoutError:
            failure = self._shed_for
        finally:
            self.account.close()
            if connection.on_lost is interrupt:
                connection.on_lost = None
        if failure is not None and not connection.is_lost:
            await self._report(failure)

    async def read_body(self, spare: Spare = Spare.REQUEST) -> bytearray:
        """Charges the body as it arrives, until `account.charge("body", 0)`."""
        if (encoding := self.header("content-encoding")) not in ("", "identity"):
            raise HttpError(415, f"Content-Encoding {encoding[:40]!r} is not supported.")
        self._check_size(int(self.header("content-length") or 0))
        body = bytearray()
        patience = self._settings.client_timeout
        credit = patience  # seconds. Bytes earn more, but what came long ago excuses no stall.
        self._is_uploading = more = True
        while more:
            self.account.set_waiting(True)
            start = time.monotonic()
            message = await self._receive_within(credit)
            credit -= time.monotonic() - start
            if message["type"] != "http.request":
                raise HttpError(400, "the client left before its body had arrived.")
            size, more = len(message["body"]), message["more_body"]
            self._check_size(len(body) + size)
            credit = min(credit + size / MIN_UPLOAD_BYTES_PER_SECOND, patience)
            self._is_uploading = more
            if not more or (len(body) + size) // _PROGRESS_BYTES > len(body) // _PROGRESS_BYTES:
                self.account.set_waiting(False)
            await self.account.claim("body", len(body) + size, "Send less", spare)
            body += message.pop("body")
            self.connection.on_body_taken(size)
        return body

    async def reply(self, value: object, status: int = 200) -> None:
        await self.reply_parts(json_parts(value), status=status)

    async def reply_parts(
        self,
        parts: Iterable[bytes],
        content_type: str = "application/json",
        status: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """A reply of more than one piece goes out in chunks, and has no Content-Length."""
        pieces = in_pieces(parts)
        first, more = next(pieces)
        length = {} if more else {"content-length": str(len(first))}
        await self.start(status, {"content-type": content_type, **length, **(headers or {})})
        await self._write_pieces(itertools.chain([(first, more)], pieces), is_end=True)

    @contextlib.asynccontextmanager
    async def event_stream(self) -> AsyncIterator[None]:
        """Sends the headers, keeps the stream alive during the block, and ends it afterwards."""
        await self.start(200, _EVENT_HEADERS)
        keeper = None
        if self._settings.sse_keep_alive_interval:
            keeper = asyncio.create_task(self._keep_alive(self._settings.sse_keep_alive_interval))
        try:
            yield
        finally:
            if keeper is not None:
                keeper.cancel()
        await self.write(_END_OF_EVENTS, more=False)

    async def write_events(self, parts: Iterable[bytes]) -> None:
        """Waits while the client is behind."""
        await self._write_pieces(in_pieces(parts), is_end=False)

    def write_events_now(self, events: bytes) -> None:
        """For a stream that has begun, and whose connection is keeping up."""
        if events:
            self.connection.write_chunk(events)
            self._last_write = time.monotonic()

    async def start(self, status: int, headers: Mapping[str, str]) -> None:
        self._started = True
        self._is_stream = headers["content-type"].startswith("text/event-stream")
        lines = [(name.encode(), value.encode()) for name, value in headers.items()]
        lines.append(
            (b"x-request-id", quote(self.request_id, string.punctuation + " ").strip().encode())
        )
        await self._send({"type": "http.response.start", "status": status, "headers": lines})

    async def write(self, piece: bytes, more: bool) -> None:
        """Adds to a reply that has started. Waits while the client is behind."""
        is_behind = not self.connection.is_keeping_up()
        if is_behind:
            self.account.set_waiting(True)
            self.account.charge("writing", _WRITING_BYTES)
        await self._send({"type": "http.response.body", "body": piece, "more_body": more})
        if is_behind:
            self.account.set_waiting(False)
        self._is_writing = more and not piece.endswith(_END_OF_EVENT)
        self._last_write = time.monotonic()

    async def _write_pieces(self, pieces: Iterable[tuple[bytes, bool]], is_end: bool) -> None:
        for piece, more in pieces:
            if piece or is_end:
                await self.write(piece, more or not is_end)
            if more:
                self.account.charge("writing", _WRITING_BYTES)
                await asyncio.sleep(0)  # making a piece takes about a millisecond
                await self.account.budget.wait_while_short()
        self.account.charge("writing", 0)

    async def _receive_within(self, seconds: float) -> Message:
        while True:
            try:
                async with asyncio.timeout(max(seconds, 0)):
                    return await self._receive()
            except TimeoutError:
                if not self.account.budget.is_short:  # or it is this server that does not read
                    raise self._too_slow() from None
                seconds = self._settings.client_timeout

    async def _keep_alive(self, interval: float) -> None:
        while True:
            await asyncio.sleep(self._last_write + interval - time.monotonic())
            if time.monotonic() >= self._last_write + interval:
                if not self._is_writing and self.connection.is_keeping_up():
                    self.connection.write_chunk(b": keep-alive\n\n")
                self._last_write = time.monotonic()

    async def _run(self, handler: Callable[["Exchange"], Awaitable[None]]) -> HttpError | None:
        """The error comes without its traceback, whose frames hold what the request held."""
        try:
            await handler(self)
        except HttpError as error:
            error.__context__ = None
            return error.with_traceback(None)
        except EbbtideError as error:
            return http_error_for(error)
        except Exception as error:
            logger.exception("Request %r failed.", self.request_id)
            return HttpError(500, f"internal error ({type(error).__name__}); see the log.")
        return None

    async def _report(self, error: HttpError) -> None:
        if not self._started:
            body = msgspec.json.encode(error.to_reply())
            await self.reply_parts([body], status=error.status, headers=error.headers)
        elif self._is_stream and not self._is_writing:
            await self.write(event(error.to_reply()) + _END_OF_EVENTS, more=False)
        else:
            self.connection.abort()  # the client must not take a part of a reply for all of it

    def _too_slow(self) -> HttpError:
        message = "the body stalled, or came too slowly. Send the request again."
        return HttpError(408, message, headers={"connection": "close"})

    def _check_size(self, size: int) -> None:
        limit = self._settings.max_body_bytes
        if size > limit:
            raise HttpError(
                413,
                f"the body is too large: {size:,} bytes, and the limit is {limit:,}. Send less, or "
                "raise --max-body-bytes.",
            )
