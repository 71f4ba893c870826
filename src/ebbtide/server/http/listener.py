"""Accepts connections while there is memory for them, and ends them when the server stops.

Those that must wait stay in the kernel's backlog, where they cost this process nothing.
"""

import asyncio
import email.utils
import logging
import socket
import ssl
from collections.abc import Sequence

import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from ebbtide.config.server import ServerSettings
from ebbtide.server.http.connection import CONNECTION_BYTES, HANDSHAKE_BYTES, Connection
from ebbtide.serving.memory.budget import RequestBudget

_ACCEPTS_AT_ONCE = 32
_RETRY_SECONDS = 0.1  # after an error such as too many open files

logger = logging.getLogger(__name__)


class HttpServer:
    """Made on the event loop, with sockets that listen. It serves until `stop_accepting`."""

    def __init__(
        self,
        app: ASGIApp,
        budget: RequestBudget,
        settings: ServerSettings,
        sockets: Sequence[socket.socket],
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=not settings.disable_uvicorn_access_log,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=settings.client_timeout,  # type: ignore[arg-type]
        )
        self._config.load()
        self._state = _DatedState()
        self._budget = budget
        self._sockets = sockets
        self._tls = tls
        self._connections: set[Connection] = set()
        self._opening: set[asyncio.Task[None]] = set()
        self._acceptors = [asyncio.create_task(self._accept_forever(sock)) for sock in sockets]
        budget.on_shortage_change = self._follow_shortage

    @property
    def num_open_requests(self) -> int:
        return len(self._state.tasks)

    @property
    def has_unfinished_replies(self) -> bool:
        """An idle TLS connection may stay for long, until its client answers the closing."""
        return bool(self._state.tasks) or any(each.has_unsent for each in self._connections)

    async def stop_accepting(self) -> None:
        """Idle connections are closed now, and the others after their replies."""
        for acceptor in self._acceptors:
            acceptor.cancel()
        await asyncio.wait([*self._acceptors, *self._opening])
        for sock in self._sockets:
            sock.close()
        for connection in list(self._connections):
            connection.shutdown()

    def abort_all(self) -> None:
        for connection in list(self._connections):
            connection.abort()

    async def _accept_forever(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        num_bytes = CONNECTION_BYTES if self._tls is None else HANDSHAKE_BYTES
        while True:
            await _until_readable(listener)
            for _ in range(_ACCEPTS_AT_ONCE):
                await self._budget.wait_for_connection(num_bytes)
                try:
                    sock, _ = listener.accept()
                except (BlockingIOError, ConnectionError):
                    break
                except OSError as error:
                    logger.debug("Cannot accept a connection: %s", error.strerror)
                    self._budget.shed_longest_waiting()
                    await asyncio.sleep(_RETRY_SECONDS)
                    break
                account = self._budget.open()
                account.charge("connection", num_bytes)
                connection = Connection(
                    self._config, self._state, account, self._connections.discard
                )
                self._connections.add(connection)
                opening = asyncio.create_task(self._open(connection, sock))
                self._opening.add(opening)
                opening.add_done_callback(self._opening.discard)

    async def _open(self, connection: Connection, sock: socket.socket) -> None:
        protocol = connection if self._tls is None else connection.behind_tls(self._tls)
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, sock)
        except OSError:  # the client has left already
            sock.close()
            connection.release()
        if connection.is_shed:
            connection.abort()

    def _follow_shortage(self) -> None:
        for connection in self._connections:
            connection.hold_reading()


class _DatedState(ServerState):
    """uvicorn's own server keeps the date fresh with a timer, even while it is idle."""

    @property
    def default_headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"date", email.utils.formatdate(usegmt=True).encode())]

    @default_headers.setter
    def default_headers(self, headers: list[tuple[bytes, bytes]]) -> None:
        pass


async def _until_readable(sock: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    is_readable = asyncio.Event()
    loop.add_reader(sock, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(sock)
