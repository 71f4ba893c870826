"""A request as it travels to a replica, and the replica's reply."""

import asyncio
import functools
import time
from collections.abc import AsyncGenerator, Mapping
from typing import NamedTuple, Self

from ebbtide.cluster.replicas import stored
from ebbtide.server.context import Context
from ebbtide.server.exchange import Exchange
from ebbtide.server.routes import OPERATIONS, Operation
from ebbtide.serving.memory.account import Spare
from ebbtide.types.errors import OverloadedError

_UNSENT_BYTES = 16 * 1024  # above this, a stream's tokens gather into one chunk
_OPERATIONS = (*OPERATIONS, stored.RECALL, stored.CREATE_FROM_WHOLE_INPUT)
_HANDLERS = {(operation.method, operation.path): operation.handler for operation in _OPERATIONS}
_PROTOCOLS = {(operation.method, operation.path): operation.protocol for operation in _OPERATIONS}


class Relayed(NamedTuple):
    """A request that has a route and may use it. The client's key does not travel."""

    method: str
    path: str  # as the table of routes has it
    path_fields: dict[str, str]
    query: bytes
    request_id: str
    has_own_id: bool
    body: bytes
    owner: str | None = None  # stands for the key

    @classmethod
    def of(cls, operation: Operation, exchange: Exchange, body: bytes = b"") -> Self:
        return cls(
            operation.method,
            operation.path,
            exchange.path_fields,
            exchange.query_string,
            exchange.request_id,
            exchange.has_own_id,
            body,
            exchange.owner,
        )


class Piece(NamedTuple):
    """A part of a reply. Only what is longer than a piece is cut within an event or a body."""

    status: int
    headers: dict[str, str]  # empty after the first piece
    body: bytes
    is_last: bool

    @property
    def is_stream(self) -> bool:
        """For a first piece."""
        return self.headers["content-type"].startswith("text/event-stream")


async def pieces_of_reply(context: Context, request: Relayed) -> AsyncGenerator[Piece]:
    """Closing or cancelling the generator aborts the request."""
    exchange = _RelayedExchange(context, request)
    handler = functools.partial(_HANDLERS[request.method, request.path], context)
    task = asyncio.create_task(exchange.answer_with(handler))
    try:
        while not (piece := await exchange.take()).is_last:
            yield piece
        yield piece
    finally:
        task.cancel()


class _RelayedExchange(Exchange):
    """Gathers what is written until it is taken."""

    def __init__(self, context: Context, request: Relayed) -> None:
        super().__init__(context.async_llm.budget, context.settings, request.request_id)
        self.has_own_id, self.owner = request.has_own_id, request.owner
        self.path_fields, self.query_string = request.path_fields, request.query
        self.protocol = _PROTOCOLS[request.method, request.path]
        self._body = request.body
        self._status = 0
        self._headers: dict[str, str] = {}
        self._is_broken = False
        self._unsent = unsent = bytearray()
        self.is_keeping_up = lambda: len(unsent) < _UNSENT_BYTES
        self._is_over = False
        self._is_ready = asyncio.Event()
        self._was_taken = asyncio.Event()

    async def read_body(self, spare: Spare = Spare.REQUEST) -> bytearray:
        await self.account.claim("body", len(self._body), "Send less", spare)
        return bytearray(self._body)

    def write_now(self, data: bytes) -> None:
        self._unsent += data
        self._last_write = time.monotonic()
        self._is_ready.set()

    async def _send_head(self, status: int, headers: Mapping[str, str]) -> None:
        self._status, self._headers = status, dict(headers)
        if "content-length" not in headers:
            self._is_ready.set()

    async def _send_body(self, piece: bytes, more: bool) -> None:
        self.write_now(piece)
        self._is_over = not more
        # Until then the reply is still charged to its request.
        if self._is_over or not self.is_keeping_up():
            self._was_taken.clear()
            await self._was_taken.wait()

    def _break_off(self) -> None:
        self._is_broken = True
        self._is_ready.set()

    async def take(self) -> Piece:
        await self._is_ready.wait()
        if self._is_broken:
            raise OverloadedError("the replica broke its reply off. Send the request again.")
        piece = Piece(self._status, self._headers, bytes(self._unsent), self._is_over)
        self._headers = {}
        self._unsent.clear()
        self._is_ready.clear()
        self._was_taken.set()
        return piece
