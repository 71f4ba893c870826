"""A request as it travels to a replica, and the replica's reply, from the server's own routes."""

import asyncio
import functools
from collections.abc import AsyncGenerator
from typing import NamedTuple, Self

from starlette.types import Message

from ebbtide.server.context import Context
from ebbtide.server.http.exchange import Exchange
from ebbtide.server.http.peer import Peer
from ebbtide.server.routes import OPERATIONS, Operation
from ebbtide.serving.memory.budget import RequestBudget
from ebbtide.types.errors import OverloadedError

_UNSENT_BYTES = 16 * 1024  # above this, a stream's tokens gather into one chunk
_HANDLERS = {(operation.method, operation.path): operation.handler for operation in OPERATIONS}


class Relayed(NamedTuple):
    """A request that has a route and may use it. The client's key does not travel."""

    method: str
    path: str  # as the table of routes has it
    path_fields: dict[str, str]
    query: bytes
    request_id: str
    has_own_id: bool
    body: bytes
    tenant: str | None = None  # whose prefix cache it uses; the front finds that from the key

    @classmethod
    def of(cls, operation: Operation, exchange: Exchange, body: bytes = b"") -> Self:
        return cls(
            operation.method,
            operation.path,
            exchange.path_fields,
            exchange.scope["query_string"],
            exchange.request_id,
            exchange.has_own_id,
            body,
            exchange.scope["state"].get("tenant"),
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
    outbox = _Outbox(context.async_llm.budget)

    async def receive() -> Message:
        return {"type": "http.request", "body": request.body, "more_body": False}

    state = {"connection": outbox, "tenant": request.tenant}
    scope = {"headers": [], "query_string": request.query, "state": state}
    exchange = Exchange(scope, receive, outbox.send, context.settings)
    exchange.path_fields = request.path_fields
    exchange.request_id, exchange.has_own_id = request.request_id, request.has_own_id
    handler = functools.partial(_HANDLERS[request.method, request.path], context)
    task = asyncio.create_task(exchange.answer_with(handler))
    try:
        while not (piece := await outbox.take()).is_last:
            yield piece
        yield piece
    finally:
        task.cancel()


class _Outbox(Peer):
    """Stands for the client's connection, and gathers what is written until it is taken."""

    def __init__(self, budget: RequestBudget) -> None:
        super().__init__(budget)
        self._status = 0
        self._headers: dict[str, str] = {}
        self._is_broken = False
        self._unsent = bytearray()
        self._is_over = False
        self._is_ready = asyncio.Event()
        self._was_taken = asyncio.Event()

    def is_keeping_up(self) -> bool:
        return len(self._unsent) < _UNSENT_BYTES

    def write_chunk(self, data: bytes) -> None:
        self._unsent += data
        self._is_ready.set()

    def abort(self) -> None:
        self._is_broken = True
        self._is_ready.set()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            self._headers = {name.decode(): value.decode() for name, value in message["headers"]}
            if "content-length" not in self._headers:
                self._is_ready.set()
            return
        self.write_chunk(message["body"])
        self._is_over = not message["more_body"]
        # Until then the reply is still charged to its request.
        if self._is_over or not self.is_keeping_up():
            self._was_taken.clear()
            await self._was_taken.wait()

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
