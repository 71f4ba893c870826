"""A client's connection: uvicorn's HTTP protocol, charged for what it holds and timed.

All use of uvicorn's and uvloop's inner classes is here. Their public ones read whatever arrives, on
any number of connections, before an application can count it.
"""

import asyncio
import re
import ssl
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import msgspec
import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState
from uvloop.loop import SSLProtocol  # type: ignore[attr-defined]

from ebbtide.server.errors import HttpError, http_error_for
from ebbtide.server.http.asgi import Peer
from ebbtide.serving.memory.account import Account
from ebbtide.types.errors import EbbtideError
from ebbtide.types.sizes import KIB

MAX_HEAD_BYTES = 64 * 1024  # the request line and the headers
MAX_HEADERS = 1024

CONNECTION_BYTES = 8 * KIB  # its socket, its parser and their objects
# What a client can make OpenSSL and uvloop buffer before the handshake fails.
HANDSHAKE_BYTES = 512 * KIB
_TLS_BYTES = 64 * KIB  # once it is over; its buffers also keep the size of the largest read
_REQUEST_BYTES = 4 * KIB  # uvicorn's objects and task
_HEADER_BYTES = 144  # a tuple of two
_USUAL_HEAD_BYTES = 16 * KIB  # more is taken only while there is room for large requests
# Parsed at a time. As objects, tiny headers and requests take a hundred times their size.
_SLICE_BYTES = 8 * KIB
_LEAST_SLICE_BYTES = 256
_END_OF_HEAD = b"\r\n\r\n"
_UNSENT_BYTES = 4 * KIB  # above this, writing waits for the client
_PER_SMALL_UNSENT_BYTE = 8  # uvloop has an object for each write that waits
_FAREWELL_SECONDS = 0.1

_UPGRADE = re.compile(rb"\r\nupgrade:[^\r]*", re.IGNORECASE)


class _Flow(FlowControl):
    """It has a second reason to stop reading, and acts on the socket itself, under any TLS."""

    is_held = False

    def hold(self, is_held: bool) -> None:
        if is_held == self.is_held:
            return
        self.is_held = is_held
        if is_held:
            self._transport.pause_reading()
        elif not self.read_paused:
            self._transport.resume_reading()

    def resume_reading(self) -> None:
        if self.is_held:
            self.read_paused = False
        super().resume_reading()


class Connection(HttpToolsProtocol, Peer):
    """One client's socket, from when it is accepted.

    A client that takes longer than the timeout over a request's head, or reads nothing of a reply
    for that long, is dropped. Bodies are timed by whoever reads them.
    """

    flow: _Flow

    def __init__(
        self,
        config: uvicorn.Config,
        state: ServerState,
        account: Account,
        on_close: Callable[["Connection"], None],
    ) -> None:
        HttpToolsProtocol.__init__(self, config, state, {})
        Peer.__init__(self, account.budget)
        self.app_state = {"connection": self}
        self._account = account
        self._on_close = on_close
        self._socket: asyncio.Transport | None = None
        self._is_tls = False
        self.is_shed = False
        self._largest_read = 0
        # The requests and their heads' sizes. The first is being answered.
        self._open: deque[tuple[RequestResponseCycle, int]] = deque()
        self._open_bytes = 0  # of their heads, and of their bodies until those are taken
        self._unparsed_bytes = 0  # since the parser last finished a head or gave a part of a body
        self._backlog = b""  # not parsed, since a request waits already behind the one answered
        self._is_in_head = False
        self._timer: asyncio.TimerHandle | None = None
        account.on_shed = self._refuse_for_memory
        account.set_waiting(True)

    @property
    def has_unsent(self) -> bool:
        return self.transport is not None and self.transport.get_write_buffer_size() > 0

    def behind_tls(self, context: ssl.SSLContext) -> asyncio.BaseProtocol:
        """The protocol for the socket."""
        self._is_tls = True
        protocol = _Tls(self.loop, self, context, None, True, None, True, self.timeout_keep_alive)
        protocol.connection = self
        return protocol

    def is_keeping_up(self) -> bool:
        return not (self.flow.write_paused or self.transport.is_closing())

    def write_chunk(self, data: bytes) -> None:
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))

    def on_body_taken(self) -> None:
        self._recount()

    def abort(self) -> None:
        for cycle, _ in self._open:
            cycle.disconnected = True
        if self._socket is not None:
            self._socket.abort()

    def hold_reading(self) -> None:
        """Stops reading while memory is short or the client is far ahead, and else goes on."""
        if self.transport is not None and not self.is_lost:  # a handshake is charged in advance
            self.flow.hold(self.budget.is_short or len(self._backlog) > _SLICE_BYTES)

    def shutdown(self) -> None:
        if self.transport is None:
            self.abort()
        else:
            super().shutdown()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = self._socket or transport
        self.flow = _Flow(self._socket)
        transport.set_write_buffer_limits(high=_UNSENT_BYTES)
        self._restart_timer()
        self._account.set_waiting(False)  # a handshake's time is not held against the request
        self._account.set_waiting(True)
        self._recount()
        if self.budget.is_short:  # the loop starts reading after this call, whatever it says
            self.loop.call_soon(self.hold_reading)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.release()
        if self.on_lost is not None:
            self.on_lost()

    def release(self) -> None:
        """May be called more than once."""
        self.is_lost = True
        # uvicorn tells only the last of several pipelined requests.
        for cycle, _ in self._open:
            cycle.disconnected = True
            cycle.body = bytearray()
        # Each of these leads back here, and would keep the memory until a full collection.
        self._open.clear()
        self.pipeline.clear()
        self.app_state, self.headers = {}, []
        self.url = self._backlog = b""
        self.cycle = self.scope = self.parser = self._socket = None  # type: ignore[assignment]
        self._stop_timer()
        self._unset_keepalive_if_required()
        self._account.close()
        self._on_close(self)

    def data_received(self, data: bytes) -> None:
        self._largest_read = max(self._largest_read, len(data))
        if not self._open and not self._is_in_head:
            data = _without_upgrade(data)
        self._backlog += data
        self._parse_backlog()

    def on_message_begin(self) -> None:
        if not self._is_in_head:
            self._is_in_head = True
            super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self._is_head_too_large:
            return  # it is refused once the parser has returned
        size = _REQUEST_BYTES + 4 * len(self.url)
        size += sum(len(name) + len(value) + _HEADER_BYTES for name, value in self.headers)
        self._is_in_head, self._unparsed_bytes = False, 0
        super().on_headers_complete()
        self._open.append((self.cycle, size))
        self._open_bytes += size
        self._account.set_waiting(False)
        if not self.flow.write_paused:
            self._stop_timer()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_in_head:  # and not a trailer, which nothing reads
            super().on_header(name, value)

    def on_body(self, body: bytes) -> None:
        if not self._is_in_head:
            self._unparsed_bytes = 0
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_in_head:
            return
        self._unparsed_bytes = 0
        super().on_message_complete()
        if not self.pipeline:
            # A large body pauses reading, and only a socket that is read shows its closing.
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        cycle, size = self._open.popleft()
        self._open_bytes -= size
        # uvicorn keeps the last request until the next comes.
        cycle.body, cycle.scope = bytearray(), {}  # type: ignore[typeddict-item]
        if not self._open and not self._is_in_head:
            self.scope, self.headers, self.url = None, [], b""  # type: ignore[assignment]
        super().on_response_complete()
        if not self._open:
            self._restart_timer()
            self._account.set_waiting(True)
        if self._backlog and not self.pipeline:
            self.loop.call_soon(self._parse_backlog)
        self._recount()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._restart_timer()
        self._recount()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._open:
            self._stop_timer()
        self._recount()

    @property
    def _is_head_too_large(self) -> bool:
        """Up to a slice of what has not been parsed may be the start of the body."""
        is_long = self._unparsed_bytes > MAX_HEAD_BYTES + _SLICE_BYTES
        return is_long or (self._is_in_head and len(self.headers) > MAX_HEADERS)

    def _parse_backlog(self) -> None:
        data, start = self._backlog, 0
        while start < len(data) and not self.pipeline and not self.transport.is_closing():
            head_end = data.find(_END_OF_HEAD, start + _LEAST_SLICE_BYTES, start + _SLICE_BYTES)
            end = start + _SLICE_BYTES if head_end < 0 else head_end + len(_END_OF_HEAD)
            part, start = data[start:end], end
            self._unparsed_bytes += len(part)
            super().data_received(part)
            if self._is_head_too_large:
                limits = f"{MAX_HEAD_BYTES:,} bytes and {MAX_HEADERS:,} headers"
                self._refuse(HttpError(431, f"the request's head is too large: over {limits}."))
        self._backlog = data[start:]
        self.hold_reading()
        self._recount()

    def _recount(self) -> None:
        if self.is_lost:
            return
        heads = self._open_bytes + self._unparsed_bytes + len(self._backlog)
        if self._is_in_head:
            heads += len(self.headers) * _HEADER_BYTES
        size = CONNECTION_BYTES + heads + sum(len(cycle.body) for cycle, _ in self._open)
        if self.flow.write_paused:
            size += self.transport.get_write_buffer_size() + _UNSENT_BYTES * _PER_SMALL_UNSENT_BYTE
        if self._is_tls:
            size += _TLS_BYTES + 3 * self._largest_read
        is_growing = size > self._account.num_bytes
        self._account.charge("connection", size)
        if is_growing and heads > _USUAL_HEAD_BYTES and (error := self.budget.refusal_of_large()):
            self._refuse_for_memory(error)

    def _refuse_for_memory(self, error: EbbtideError) -> None:
        self.is_shed = True
        if self._is_in_head and not self.has_unsent:
            self._refuse(http_error_for(error))
        else:
            self.abort()

    def _refuse(self, error: HttpError) -> None:
        """Answers a request that no handler has seen."""
        if self._open:
            return self.abort()
        body = msgspec.json.encode(error.to_reply())
        headers = {"content-type": "application/json", "content-length": len(body), **error.headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        status = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}"
        head = f"{status}\r\n{lines}connection: close\r\n\r\n"
        if not self.transport.is_closing():
            self.transport.write(head.encode() + body)
            self.transport.close()
        # Under TLS, closing waits for the client.
        self.loop.call_later(_FAREWELL_SECONDS, self.abort)

    def _restart_timer(self) -> None:
        self._stop_timer()
        if not self.is_lost:
            unsent = self.transport.get_write_buffer_size()
            self._timer = self.loop.call_later(self.timeout_keep_alive, self._time_out, unsent)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _time_out(self, unsent_before: int) -> None:
        is_reading_slowly = 0 < self.transport.get_write_buffer_size() < unsent_before
        if is_reading_slowly or (self.flow.is_held and not unsent_before):
            self._restart_timer()
        else:
            self.abort()


class _Tls(SSLProtocol):  # type: ignore[misc]
    """Tells its connection of the socket, and of a handshake that has failed."""

    connection: Connection

    def connection_made(self, transport: Any) -> None:
        self.connection._socket = transport
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.connection.transport is None:
            self.connection.release()
        del self.connection


def _without_upgrade(data: bytes) -> bytes:
    """Java's client offers HTTP/2 with every request, and the parser would then skip the body."""
    head_end = data.find(_END_OF_HEAD, 0, MAX_HEAD_BYTES)
    if data[:5] == b"POST " and (upgrade := _UPGRADE.search(data, 0, max(head_end, 0))):
        return data[: upgrade.start()] + data[upgrade.end() :]
    return data
