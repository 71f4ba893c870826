"""A small HTTP/1.1 client that notes when each piece of a reply arrives.

The load generator often shares its cores with the server. General clients wake a task and run
several layers of Python for every chunk; here a chunk costs one parser call and one append.
"""

import asyncio
import contextlib
import json
import re
import ssl
import time
import urllib.parse
from dataclasses import dataclass, field
from typing import Any, Self, cast

import httptools
import uvloop

from ebbtide.io.redaction import HIDDEN, is_secret_name
from ebbtide.types.errors import EbbtideError, SettingsError

MAX_REPLY_BYTES = 256 * 2**20
# Servers close idle connections after a few seconds. Reusing one just then would fail a request.
_MAX_IDLE_SECONDS = 1.0
_SHORTEST_SECRET = 4  # characters; hiding a shorter value would only garble a message


class RequestFailedError(EbbtideError):
    """A request that got no complete reply."""


def url_of(host: str, port: int) -> str:
    host = host.strip("[]")
    if "/" in host or host.count(":") == 1:
        raise SettingsError("--host takes a name alone; give the rest to --base-url instead")
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@dataclass(frozen=True)
class Address:
    """A server, and how to be let in."""

    host: str
    port: int
    root_path: str = ""
    tls: bool = False
    verify: bool = True
    uds: str | None = None  # connect to this Unix socket in place of the host and port
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        for name, value in self.headers:
            if not (name and (name + value).isprintable()) or set(name) & set(": "):
                start = re.split(r"[^\w-]", name)[0]  # the rest may be the value
                raise SettingsError(f"header {start!r} has a line break or a stray character")

    @classmethod
    def from_url(cls, url: str, **options: Any) -> Self:
        """Takes the server's root, or the address ending in /v1 that OpenAI's clients take."""
        # The URL is not shown, since what is wrong with it may be a password or a signature.
        refusal = SettingsError(
            "that is not a server's address like http://127.0.0.1:8000, which has no query"
        )
        try:
            parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port
            host = (parts.hostname or "").encode("idna").decode()
        except ValueError:
            raise refusal from None
        if parts.username is not None:
            raise SettingsError("the address holds a user name; give --api-key instead")
        if parts.scheme not in ("http", "https") or not host or parts.query or parts.fragment:
            raise refusal
        tls = parts.scheme == "https"
        root_path = parts.path.rstrip("/").removesuffix("/v1")
        return cls(host, port or (443 if tls else 80), root_path, tls, **options)

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"

    def __str__(self) -> str:
        return self.uds or f"{'https' if self.tls else 'http'}://{self.authority}{self.root_path}"


@dataclass(slots=True)
class Response:
    status: int = 0
    pieces: list[tuple[float, bytes]] = field(default_factory=list)  # perf_counter() and body bytes
    ended: float = 0.0

    @property
    def body(self) -> bytes:
        return b"".join(piece for _, piece in self.pieces)


def ask(address: Address, method: str, route: str, timeout: float, body: object = None) -> Response:
    """One request, from outside an event loop."""

    async def request() -> Response:
        with contextlib.closing(HttpClient(address)) as client:
            return await client.request(method, route, body, timeout)

    return uvloop.run(request())


class HttpClient:
    """Opens a connection for each request in flight, and reuses those that have just finished."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._idle: list[_Connection] = []
        self._tls = ssl.create_default_context() if address.tls else None
        if self._tls and not address.verify:
            self._tls.check_hostname = False
            self._tls.verify_mode = ssl.CERT_NONE
        headers = {"host": address.authority, "content-type": "application/json"}
        headers |= {"accept-encoding": "identity", "user-agent": "ebbtide-bench"}
        headers |= {name.lower(): value for name, value in address.headers}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())

    async def request(self, method: str, path: str, body: object, timeout: float) -> Response:
        content = b"" if body is None else json.dumps(body).encode()
        route = urllib.parse.quote(self._address.root_path + path, safe="/%?=&:@")
        head = f"{method} {route} HTTP/1.1\r\n{self._headers}content-length: {len(content)}\r\n\r\n"
        try:
            async with asyncio.timeout(timeout) as deadline:
                connection = await self._connect()
                response = await connection.exchange(head.encode() + content)
        except OSError as error:
            if deadline.expired():
                raise RequestFailedError(f"no complete reply within {timeout:g} s") from None
            reason = error.strerror or str(error) or type(error).__name__
            raise RequestFailedError(f"cannot connect to {self._address}: {reason}") from None
        self._idle.append(connection)
        if response.status >= 400:
            self._hide_secrets(response, path, body)
        return response

    def _hide_secrets(self, refusal: Response, path: str, body: object) -> None:
        """Some servers quote what they were sent, and their errors are printed and saved."""
        sent = [word for _, value in self._address.headers for word in value.split()[-1:]]
        sent += [value for _, value in urllib.parse.parse_qsl(path.partition("?")[2])]
        if isinstance(body, dict):
            sent += [str(value) for name, value in body.items() if is_secret_name(name)]
        text = refusal.body
        for secret in sent:
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret.encode(errors="replace"), HIDDEN.encode())
        refusal.pieces = [(refusal.ended, text)]

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _connect(self) -> "_Connection":
        while self._idle:
            if (connection := self._idle.pop()).reusable:
                return connection
            connection.close()
        loop = asyncio.get_running_loop()
        address = self._address
        if address.uds:
            name = address.host if self._tls else None
            opening = loop.create_unix_connection(
                _Connection, address.uds, ssl=self._tls, server_hostname=name
            )
        else:
            opening = loop.create_connection(_Connection, address.host, address.port, ssl=self._tls)
        return (await opening)[1]


class _Connection(asyncio.Protocol):
    """The `on_` methods are the parser's callbacks."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._response = Response()
        self._finished: asyncio.Future[Response] = asyncio.Future()
        self._finished.cancel()  # it is done whenever no reply is awaited
        self._has_framing = False  # without a length or chunks, the body ends with the connection
        self._received_bytes = 0
        self._received_at = 0.0

    @property
    def reusable(self) -> bool:
        idle = time.perf_counter() - self._received_at
        return not self._transport.is_closing() and idle < _MAX_IDLE_SECONDS

    async def exchange(self, message: bytes) -> Response:
        if self._transport.is_closing():
            raise RequestFailedError("the server closed the connection before the request was sent")
        self._response = Response()
        self._has_framing = False
        self._received_bytes = 0
        self._finished = asyncio.get_running_loop().create_future()
        self._transport.write(message)
        try:
            return await self._finished
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received_at = time.perf_counter()
        self._received_bytes += len(data)
        if self._finished.done() or self._received_bytes > MAX_REPLY_BYTES:
            self._fail(f"the reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB")
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(f"the reply is not HTTP: {error}")

    def connection_lost(self, exc: Exception | None) -> None:
        if self._response.status and not self._has_framing and exc is None:
            self._finish()
        else:
            self._fail("the server closed the connection before the reply was complete")

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() in (b"content-length", b"transfer-encoding"):
            self._has_framing = True

    def on_headers_complete(self) -> None:
        self._response.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._response.pieces.append((self._received_at, body))

    def on_message_complete(self) -> None:
        if self._response.status < 200:  # an interim reply: the real one follows
            self._response.status = 0
            return
        self._finish()
        if not self._parser.should_keep_alive():
            self.close()

    def _finish(self) -> None:
        if not self._finished.done():
            self._response.ended = self._received_at
            self._finished.set_result(self._response)

    def _fail(self, reason: str) -> None:
        if not self._finished.done():
            self._finished.set_exception(RequestFailedError(reason))
        self.close()
