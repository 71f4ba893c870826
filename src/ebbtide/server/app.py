"""The ASGI application: checks who is calling, and finds the route."""

import functools
import hashlib
import hmac
import os
import re
from collections.abc import Awaitable, Callable, Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from ebbtide.config.server import API_KEY_VARIABLES, ServerSettings
from ebbtide.server.errors import HttpError
from ebbtide.server.exchange import Exchange
from ebbtide.server.openapi import openapi_document
from ebbtide.server.routes import OPEN_PATHS, Operation

Perform = Callable[[Operation, Exchange], Awaitable[None]]


def api_keys(settings: ServerSettings) -> tuple[str, ...]:
    from_environment = tuple(key for key in map(os.environ.get, API_KEY_VARIABLES) if key)
    return settings.api_key or from_environment[:1]


def build_app(
    settings: ServerSettings, operations: Sequence[Operation], perform: Perform
) -> ASGIApp:
    """`perform` gets each request that has a route and may use it."""
    app = _App(settings, operations, perform)
    if not settings.allowed_origins:
        return app
    from starlette.middleware.cors import CORSMiddleware  # slow to import, and rarely wanted

    return CORSMiddleware(
        app,
        allow_origins=settings.allowed_origins,
        allow_methods=settings.allowed_methods,
        allow_headers=settings.allowed_headers,
        allow_credentials=settings.allow_credentials,
        expose_headers=("retry-after", "x-request-id"),
    )


def _digest(key: str) -> bytes:
    """Digests are all of one length, so comparing them does not show a key's."""
    return hashlib.sha256(key.strip().encode(errors="replace")).digest()


class _App:
    def __init__(
        self, settings: ServerSettings, operations: Sequence[Operation], perform: Perform
    ) -> None:
        self._settings = settings
        self._keys = [_digest(key) for key in api_keys(settings)]
        self._root_path = (settings.root_path or "").rstrip("/")
        self._operations = operations
        self._perform = perform
        self._describe = Operation("GET", "/openapi.json", lambda _, to: self._openapi(to))
        self._routes = [
            (re.compile(operation.path.replace("{model}", "(?P<model>.*)"), re.DOTALL), operation)
            for operation in (*operations, self._describe)
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(scope, receive, send, self._settings).answer_with(self._dispatch)

    async def _dispatch(self, exchange: Exchange) -> None:
        path, matches = self._match(exchange.scope["path"])
        if self._keys and path not in OPEN_PATHS:
            self._check_key(exchange)
        method = "GET" if exchange.scope["method"] == "HEAD" else exchange.scope["method"]
        if not matches:
            raise HttpError(404, f"there is no route {path[:200]!r}. /openapi.json lists them.")
        if method not in matches:
            allowed = ", ".join(matches)
            message = f"{path[:200]!r} takes {allowed}, not {method}."
            raise HttpError(405, message, headers={"allow": allowed})
        if method != "GET":
            self._check_origin(exchange)
        operation, exchange.path_fields = matches[method]
        if operation is self._describe:
            await self._openapi(exchange)
        else:
            await self._perform(operation, exchange)

    def _match(self, path: str) -> tuple[str, dict[str, tuple[Operation, dict[str, str]]]]:
        """A proxy may or may not take the root path off, and a client may add a slash."""
        bare = path.removeprefix(self._root_path)
        for candidate in (bare, path, bare.removesuffix("/")):
            matches = {
                operation.method: (operation, found.groupdict())
                for pattern, operation in self._routes
                if (found := pattern.fullmatch(candidate))
            }
            if matches:
                return candidate, matches
        return path, {}

    def _check_key(self, exchange: Exchange) -> None:
        scheme, _, key = exchange.header("authorization").partition(" ")
        given = _digest(key)
        # A sum, unlike `any`, goes on after a match.
        matches = sum(hmac.compare_digest(given, known) for known in self._keys)
        if not matches or scheme.lower() != "bearer":
            raise HttpError(
                401,
                "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
                code="invalid_api_key",
                headers={"www-authenticate": "Bearer"},
            )

    def _check_origin(self, exchange: Exchange) -> None:
        """A browser lets any page post a form without asking first. Only JSON makes it ask."""
        origin = exchange.header("origin")
        allowed = self._settings.allowed_origins
        is_json = exchange.header("content-type").lower().startswith("application/json")
        if origin and not is_json and origin not in allowed and "*" not in allowed:
            message = (
                f"pages from {origin[:200]!r} may not call this server. See --allowed-origins."
            )
            raise HttpError(403, message)

    @functools.cached_property
    def _document(self) -> dict[str, object]:
        return openapi_document(self._operations, self._root_path, needs_key=bool(self._keys))

    async def _openapi(self, exchange: Exchange) -> None:
        await exchange.reply(self._document)
