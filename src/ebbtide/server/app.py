"""The ASGI application: checks who is calling, and finds the route."""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from ebbtide.config.server import ServerSettings
from ebbtide.server.access import KeyRing, SitePolicy
from ebbtide.server.exchange import Exchange
from ebbtide.server.http.asgi import AsgiExchange
from ebbtide.server.misses import Misses
from ebbtide.server.openapi import openapi_document
from ebbtide.server.routes import ADMINISTRATIVE, OPEN_PATHS, Operation
from ebbtide.server.ui.routes import page_routes

Perform = Callable[[Operation, Exchange], Awaitable[None]]


def build_app(
    settings: ServerSettings, operations: Sequence[Operation], perform: Perform
) -> ASGIApp:
    """`perform` gets each request that has a route and may use it, with its `owner` set."""
    keys, root_path = KeyRing(settings), (settings.root_path or "").rstrip("/")
    document = functools.cache(lambda: openapi_document(operations, root_path, keys))

    async def describe(_: object, exchange: Exchange) -> None:
        await exchange.reply(document())

    def perform_any(operation: Operation, exchange: Exchange) -> Awaitable[None]:
        return (describe if operation.handler is describe else perform)(operation, exchange)

    by_path: dict[str, dict[str, Operation]] = {}
    for operation in (*operations, Operation("GET", "/openapi.json", describe)):
        by_path.setdefault(operation.path, {})[operation.method] = operation
    misses = Misses(operations, root_path)
    endpoint = functools.partial(_Endpoint, settings, keys, misses, perform_any)
    # A proxy may or may not take the root path off, and a client may add a slash.
    prefixes = dict.fromkeys((root_path, ""))
    routes = [
        Route(prefix + path.replace("}", ":path}") + slash, endpoint(methods, path in OPEN_PATHS))
        for slash in ("", "/")
        for prefix in prefixes
        for path, methods in by_path.items()
    ]
    routes += page_routes(settings, prefixes)
    router = Router(routes, redirect_slashes=False, default=endpoint({}))
    return with_site_policy(_with_cors(router, settings), settings)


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
            exchange = AsgiExchange(scope, receive, send, settings)
            await exchange.reply(refusal.to_reply(), refusal.status)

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


@dataclass(frozen=True)
class _Endpoint:
    """The operations of one path. The key comes first, so a stranger learns of no route."""

    settings: ServerSettings
    keys: KeyRing
    misses: Misses
    perform: Perform
    by_method: Mapping[str, Operation]
    is_open: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = AsgiExchange(scope, receive, send, self.settings)
        await exchange.answer_with(functools.partial(self._answer, scope, exchange.header))

    async def _answer(self, scope: Scope, header: Callable[[str], str], exchange: Exchange) -> None:
        method, path = scope["method"], scope["path"][:200]
        operation = self.by_method.get("GET" if method == "HEAD" else method)
        if self.by_method:
            exchange.protocol = (operation or next(iter(self.by_method.values()))).protocol
        if not self.is_open:
            exchange.owner = self.keys.authenticate(
                header("authorization"), header("x-api-key"), operation in ADMINISTRATIVE
            )
        if operation is None:
            raise self.misses.error_for(method, path, self.by_method)
        await self.perform(operation, exchange)
