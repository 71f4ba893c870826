"""An `Exchange` over ASGI."""

import asyncio
import time
from collections.abc import Callable, Mapping

from starlette.types import Message, Receive, Scope, Send

from ebbtide.config.server import ServerSettings
from ebbtide.server.decoding import check_size
from ebbtide.server.errors import HttpError
from ebbtide.server.exchange import Exchange, Handler
from ebbtide.serving.memory.account import Spare
from ebbtide.serving.memory.budget import RequestBudget
from ebbtide.types.errors import EbbtideError

MIN_UPLOAD_BYTES_PER_SECOND = 1024  # an upload may fall behind this by the client's timeout
_PROGRESS_BYTES = 256 * 1024  # an upload counts as waiting since it last passed a multiple of this


class Peer:
    """What an exchange needs of its connection, beyond ASGI: `scope["state"]["connection"]`.

    As it stands it is for another ASGI server's connection, of which nothing is known.
    """

    def __init__(self, budget: RequestBudget) -> None:
        self.budget = budget
        self.is_lost = False
        self.on_lost: Callable[[], None] | None = None

    def is_keeping_up(self) -> bool:
        return False

    def write_chunk(self, data: bytes) -> None:
        """Adds to a chunked reply whose headers have gone out, while `is_keeping_up`."""
        raise NotImplementedError

    def on_body_taken(self) -> None:
        """What has come of a body is now charged to its request."""

    def abort(self) -> None:
        """Breaks off a reply. An ASGI server does that to one that is left unfinished."""


class AsgiExchange(Exchange):
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, settings: ServerSettings
    ) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._peer: Peer = scope["state"]["connection"]
        self.is_keeping_up = self._peer.is_keeping_up
        self._is_uploading = False
        super().__init__(self._peer.budget, settings, self.header("x-request-id"))
        self.query_string = scope["query_string"]
        self.path_fields = scope.get("path_params", {})

    def header(self, name: str) -> str:
        """The last of that name, or empty if there is none."""
        wanted = name.encode()
        values = (value for key, value in reversed(self._scope["headers"]) if key == wanted)
        return next(values, b"").decode(errors="replace")

    async def answer_with(self, handler: Handler) -> None:
        peer = self._peer
        if peer.is_lost:
            return
        peer.on_lost = self.interrupt
        try:
            await super().answer_with(handler)
        finally:
            if peer.on_lost == self.interrupt:  # and not yet the next request's
                peer.on_lost = None

    async def read_body(self, spare: Spare = Spare.REQUEST) -> bytearray:
        if (encoding := self.header("content-encoding")) not in ("", "identity"):
            raise HttpError(415, f"Content-Encoding {encoding[:40]!r} is not supported.")
        check_size(int(self.header("content-length") or 0), self.most_body_bytes)
        body = bytearray()
        patience = self._settings.client_timeout
        credit = patience  # seconds. Bytes earn more, but what came long ago excuses no stall.
        self._is_uploading = True
        while self._is_uploading:
            self.account.set_waiting(True)
            start = time.monotonic()
            message = await self._receive_within(credit)
            credit -= time.monotonic() - start
            if message["type"] != "http.request":
                raise HttpError(400, "the client left before its body had arrived.")
            size, self._is_uploading = len(body) + len(message["body"]), message["more_body"]
            check_size(size, self.most_body_bytes)
            credit = min(credit + (size - len(body)) / MIN_UPLOAD_BYTES_PER_SECOND, patience)
            if not self._is_uploading or size // _PROGRESS_BYTES > len(body) // _PROGRESS_BYTES:
                self.account.set_waiting(False)
            await self.account.claim("body", size, "Send less", spare)
            body += message.pop("body")
            self._peer.on_body_taken()
        return body

    def write_now(self, data: bytes) -> None:
        self._peer.write_chunk(data)
        self._last_write = time.monotonic()

    async def _send_head(self, status: int, headers: Mapping[str, str]) -> None:
        lines = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": lines})

    async def _send_body(self, piece: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": piece, "more_body": more})

    def _break_off(self) -> None:
        self._peer.abort()

    def _shed(self, error: EbbtideError | HttpError) -> None:
        super()._shed(_too_slow() if self._is_uploading else error)

    async def _receive_within(self, seconds: float) -> Message:
        while True:
            try:
                async with asyncio.timeout(max(seconds, 0)):
                    return await self._receive()
            except TimeoutError:
                if not self.account.budget.is_short:  # or it is this server that does not read
                    raise _too_slow() from None
                seconds = self._settings.client_timeout


def _too_slow() -> HttpError:
    message = "the body stalled, or came too slowly. Send the request again."
    return HttpError(408, message, headers={"connection": "close"})
