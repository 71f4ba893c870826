"""One request and its reply, as a route sees them. A subclass carries them: over ASGI, or Ray."""

import asyncio
import contextlib
import itertools
import os
import string
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import TypeAlias
from urllib.parse import parse_qs, quote

from ebbtide.config.server import ServerSettings
from ebbtide.server.errors import HttpError, http_error_for
from ebbtide.server.framing import END_OF_EVENT, Framing
from ebbtide.server.json_pieces import PIECE_BYTES, in_pieces, json_parts
from ebbtide.server.openai.requests import MAX_REQUEST_ID_CHARACTERS
from ebbtide.server.protocol import OPENAI
from ebbtide.serving.memory.account import Spare
from ebbtide.serving.memory.budget import RequestBudget
from ebbtide.types.errors import EbbtideError

Handler: TypeAlias = Callable[["Exchange"], Awaitable[None]]

_EXCHANGE_BYTES = 6 * 1024  # its tasks, and the objects that write its reply
_WRITING_BYTES = 5 * PIECE_BYTES  # the piece that waits, the next, and the objects that make it
_EVENT_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would gather the chunks
}


class Exchange(ABC):
    is_keeping_up: Callable[[], bool]  # whether a write would go out at once

    def __init__(self, budget: RequestBudget, settings: ServerSettings, given_id: str) -> None:
        self.arrival = time.monotonic()
        self.account = budget.open()
        self.has_own_id = bool(given_id)
        self.request_id = given_id[:MAX_REQUEST_ID_CHARACTERS] or os.urandom(16).hex()
        self.path_fields: dict[str, str] = {}  # by their names in the route
        self.query_string = b""
        self.owner: str | None = None  # stands for its API key
        self.protocol = OPENAI  # its route's
        self._settings = settings
        self.most_body_bytes = settings.max_body_bytes  # more, where a model takes images
        self._framing: Framing | None = None  # its stream's own
        # A deadline that is moved to now is a cancellation which its block then takes back.
        self._presence = asyncio.timeout(None)
        self._has_started = False
        self._is_stream = False
        self._is_writing = False  # a reply or an event has begun, and nothing may come between
        self._last_write = self.arrival
        self._failure: HttpError | None = None

    @property
    def tenant(self) -> str | None:
        """Whose prefix cache it uses. None is the common one."""
        return None if self._settings.share_prefix_cache else self.owner

    @abstractmethod
    async def read_body(self, spare: Spare = Spare.REQUEST) -> bytearray:
        """Charges the body as it arrives, until `account.charge("body", 0)`."""

    @abstractmethod
    def write_now(self, data: bytes) -> None:
        """For a stream that has begun, and is keeping up. It sets `_last_write`."""

    @abstractmethod
    async def _send_head(self, status: int, headers: Mapping[str, str]) -> None: ...

    @abstractmethod
    async def _send_body(self, piece: bytes, more: bool) -> None: ...

    @abstractmethod
    def _break_off(self) -> None:
        """So that the client does not take a part of a reply for all of it."""

    def query(self, name: str) -> list[str]:
        return parse_qs(self.query_string.decode(errors="replace")).get(name, [])

    async def answer_with(self, handler: Handler) -> None:
        """Runs the handler until it ends, is shed or is interrupted, and reports its errors."""
        self.account.on_shed = self._shed
        with contextlib.suppress(TimeoutError), self.account:
            async with self._presence:
                self.account.charge("exchange", _EXCHANGE_BYTES)
                self._failure = await self._run(handler)
        if self._failure is not None:
            await self._report(self._failure)

    def interrupt(self) -> None:
        """Cancels the handler, if it is running."""
        with contextlib.suppress(RuntimeError):
            self._presence.reschedule(0)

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
    async def event_stream(self, framing: Framing | None = None) -> AsyncIterator[None]:
        """Sends the headers, keeps the stream alive during the block, and ends it afterwards."""
        self._framing = framing = framing or self.protocol.framing
        await self.start(200, _EVENT_HEADERS)
        interval = self._settings.sse_keep_alive_interval
        keeper = asyncio.create_task(self._keep_alive(interval, framing)) if interval else None
        try:
            yield
        finally:
            if keeper is not None:
                keeper.cancel()
        await self.write(framing.end(), more=False)

    async def write_events(self, parts: Iterable[bytes]) -> None:
        """Waits while the client is behind."""
        await self._write_pieces(in_pieces(parts), is_end=False)

    async def start(self, status: int, headers: Mapping[str, str]) -> None:
        self._has_started = True
        self._is_stream = headers["content-type"].startswith("text/event-stream")
        request_id = quote(self.request_id, string.punctuation + " ").strip()
        ids = dict.fromkeys(("x-request-id", self.protocol.request_id_header), request_id)
        await self._send_head(status, {**ids, **headers})

    async def write(self, piece: bytes, more: bool) -> None:
        """Adds to a reply that has started. Waits while the client is behind."""
        is_behind = not self.is_keeping_up()
        if is_behind:
            self.account.set_waiting(True)
            self.account.charge("writing", _WRITING_BYTES)
        await self._send_body(piece, more)
        if is_behind:
            self.account.set_waiting(False)
        self._is_writing = more and not piece.endswith(END_OF_EVENT)
        self._last_write = time.monotonic()

    async def _write_pieces(self, pieces: Iterable[tuple[bytes, bool]], is_end: bool) -> None:
        for piece, more in pieces:
            if piece or is_end:
                await self.write(piece, more or not is_end)
            if more:
                self._is_writing = True  # later events have been made, and may be numbered
                self.account.charge("writing", _WRITING_BYTES)
                await asyncio.sleep(0)  # making a piece takes about a millisecond
                await self.account.budget.wait_while_short()
        self.account.charge("writing", 0)

    async def _keep_alive(self, interval: float, framing: Framing) -> None:
        while True:
            await asyncio.sleep(self._last_write + interval - time.monotonic())
            if time.monotonic() >= self._last_write + interval:
                if not self._is_writing and self.is_keeping_up():
                    self.write_now(framing.keep_alive())
                self._last_write = time.monotonic()

    def _shed(self, error: EbbtideError | HttpError) -> None:
        self._failure = http_error_for(error)
        self.interrupt()

    async def _run(self, handler: Handler) -> HttpError | None:
        try:
            await handler(self)
        except Exception as error:
            return http_error_for(error, self.request_id)
        return None

    async def _report(self, error: HttpError) -> None:
        if not self._has_started:
            parts = json_parts(self.protocol.error_reply(error))
            await self.reply_parts(parts, status=error.status, headers=error.headers)
        elif self._is_stream and not self._is_writing:
            framing = self._framing or self.protocol.framing
            await self.write(framing.failure(error), more=False)
        else:
            self._break_off()
