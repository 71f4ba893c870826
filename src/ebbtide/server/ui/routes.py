"""Sends the page's files. They need no API key: the page asks for that, and holds no secret."""

import functools
import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from starlette.responses import RedirectResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ebbtide.config.server import ServerSettings
from ebbtide.server.errors import HttpError
from ebbtide.server.http.asgi import AsgiExchange
from ebbtide.server.json_pieces import PIECE_BYTES
from ebbtide.types.checks import shown

_FOLDER = Path(__file__).with_name("static")
_CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".svg": "image/svg+xml",
    ".txt": "text/plain; charset=utf-8",
}
# A model's words can be chosen by whoever wrote a document that it read. If any got past the
# sanitiser as markup, they could still run nothing and send nothing elsewhere.
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # so that an upgraded server's page is never mixed with the old
}


class _File(NamedTuple):
    path: Path
    etag: str


@functools.cache
def _files() -> dict[str, _File]:
    """By their names in a URL. Nothing else can be asked for, so no name leaves the folder."""
    files = {}
    for path in _FOLDER.rglob("*"):
        if path.suffix in _CONTENT_TYPES:
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            files[path.relative_to(_FOLDER).as_posix()] = _File(path, f'"{digest[:32]}"')
    return files


def page_routes(settings: ServerSettings, prefixes: Collection[str]) -> list[Route]:
    """`prefixes` are the root path and none."""
    page = _Page(settings)
    paths = [prefix + path for prefix in prefixes for path in ("/", "/ui/{file:path}")]
    routes = [Route(path, page, methods=["GET"]) for path in paths]
    # The page's links are relative, so its own address must end in a slash.
    return routes + [
        Route(prefix, RedirectResponse(f"{prefix}/"), methods=["GET"])
        for prefix in filter(None, prefixes)
    ]


@dataclass(frozen=True)
class _Page:
    settings: ServerSettings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = AsgiExchange(scope, receive, send, self.settings)
        await exchange.answer_with(lambda _: _send_file(exchange))


async def _send_file(exchange: AsgiExchange) -> None:
    name = exchange.path_fields.get("file", "index.html")
    file = _files().get(name)
    if file is None:
        raise HttpError(404, f"the page has no file {shown(name)}.")
    headers = _HEADERS | {"content-type": _CONTENT_TYPES[file.path.suffix], "etag": file.etag}
    if exchange.header("if-none-match") == file.etag:
        await exchange.start(304, headers)
        await exchange.write(b"", more=False)
    else:
        await exchange.reply_parts(_pieces(file.path), headers=headers)


def _pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while piece := file.read(PIECE_BYTES):
            yield piece
