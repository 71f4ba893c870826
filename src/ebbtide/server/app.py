"""The ASGI application: checks who is calling, and finds the route."""

import functools
import re
from collections.abc import Awaitable, Callable, Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ebbtide.config.server import ServerSettings
from ebbtide.server.access import KeyRing, SitePolicy
from ebbtide.server.errors import HttpError
from ebbtide.server.http.exchange import Exchange
from ebbtide.server.openapi import openapi_document
from ebbtide.server.routes import ADMINISTRATIVE, OPEN_PATHS, Operation

Perform = Callable[[Operation, Exchange], Awaitable[None]]


def build_app(
    settings: ServerSettings, operations: Sequence[Operation], perform: Perform
) -> ASGIApp:
    """`perform` gets each request that has a route and may use it.

    By then `scope["state"]["tenant"]` says whose prefix cache it uses; None is the common one.
    """
    return with_site_policy(_with_cors(_App(settings, operations, perform), settings), settings)


def with_site_policy(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    """Refuses foreign host names and origins before `app` sees them."""
    sites = SitePolicy(settings)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(raw=scope["headers"])
        is_tls = scope.get("scheme") == "https"
        refusal = sites.refusal(headers.get("host", ""), headers.get("origin", ""), is_tls)
        if refusal is None:
            await app(scope, receive, send)
        else:
            await Exchange(scope, receive, send, settings).reply(refusal.to_reply(), refusal.status)

    return guarded


def _with_cors(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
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


class _App:
    def __init__(
        self, settings: ServerSettings, operations: Sequence[Operation], perform: Perform
    ) -> None:
        self._settings = settings
        self._keys = KeyRing(settings)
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
        method = "GET" if exchange.scope["method"] == "HEAD" else exchange.scope["method"]
        if path not in OPEN_PATHS:
            is_admin_route = method in matches and matches[method][0] in ADMINISTRATIVE
            tenant = self._keys.authenticate(exchange.header("authorization"), is_admin_route)
            exchange.scope["state"]["tenant"] = tenant
        if not matches:
            raise HttpError(404, f"there is no route {path[:200]!r}. /openapi.json lists them.")
        if method not in matches:
            allowed = ", ".join(matches)
            message = f"{path[:200]!r} takes {allowed}, not {method}."
            raise HttpError(405, message, headers={"allow": allowed})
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

    @functools.cached_property
    def _document(self) -> dict[str, object]:
        return openapi_document(self._operations, self._root_path, self._keys)

    async def _openapi(self, exchange: Exchange) -> None:
        await exchange.reply(self._document)
