"""Runs the HTTP server from start to end: ready, serving, draining, stopped."""

import asyncio
import functools
import logging
import signal
import socket
import ssl
import sys
import time
from collections.abc import Callable
from typing import Protocol

import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from ebbtide.config.layers import ServeSettings
from ebbtide.config.server import ServerSettings
from ebbtide.engine_core.process import EngineProcess
from ebbtide.server import info_routes
from ebbtide.server.app import build_app, with_site_policy
from ebbtide.server.context import Context
from ebbtide.server.http.asgi import AsgiExchange
from ebbtide.server.http.listener import HttpServer
from ebbtide.server.http.logs import log_loop_error, route_uvicorn_logs
from ebbtide.server.http.sockets import start_listening, url_of
from ebbtide.server.http.tls import tls_context
from ebbtide.server.routes import operations_for
from ebbtide.serving.async_llm import AsyncLLM
from ebbtide.serving.memory.budget import RequestBudget
from ebbtide.serving.stats_log import log_stats_forever
from ebbtide.types.errors import EngineDeadError

# The event loop waits up to this long for the interpreter whenever a worker thread has it.
SWITCH_SECONDS = 0.001
_FAREWELL_SECONDS = 0.5  # for the errors of requests that are cut short to be written
_POLL_SECONDS = 0.02

logger = logging.getLogger(__name__)


class Service(Protocol):
    """What answers behind the listener: an engine, or replicas."""

    app: ASGIApp
    budget: RequestBudget
    title: str  # what is served, for the log

    def start(self, stop: Callable[[], None]) -> None:
        """Called on the event loop. `stop` ends the server at once."""

    def fail_all(self, reason: str) -> None:
        """Ends every open request with this error."""


class OwnEngine:
    """Answers from an engine of this server's own."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.budget = context.async_llm.budget
        on_demand = ["models on demand"] if context.on_demand else []
        self.title = ", ".join([*context.async_llm.models, *on_demand])
        self.app = build_app(
            context.settings,
            operations_for(context.settings, context.served.process.profile),
            lambda operation, exchange: operation.handler(context, exchange),
        )

    def start(self, stop: Callable[[], None]) -> None:
        async_llm = self._context.async_llm
        async_llm.on_death = stop
        async_llm.client.attach()
        if not self._context.settings.disable_log_stats:
            self._stats_task = asyncio.create_task(log_stats_forever(async_llm))

    def fail_all(self, reason: str) -> None:
        self._context.async_llm.fail_all(reason)


def serve(settings: ServeSettings, sockets: list[socket.socket], process: EngineProcess) -> None:
    """Returns after SIGTERM or SIGHUP, once drained. Raises EngineDeadError if the engine dies."""
    tls = tls_context(settings.server)
    context = Context(settings, AsyncLLM(process, settings.models, settings.process))
    try:
        listen(OwnEngine(context), settings.server, sockets, tls)
    finally:
        context.async_llm.workers.close()
    if context.async_llm.client.death is not None:
        raise EngineDeadError(context.async_llm.client.death)


def serve_metrics(context: Context, sockets: list[socket.socket]) -> HttpServer:
    """For a batch job. Every path gives the metrics, as with Prometheus's own little server."""
    settings = context.settings

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        exchange = AsgiExchange(scope, receive, send, settings)
        await exchange.answer_with(functools.partial(info_routes.metrics, context))

    start_listening(sockets, settings)
    logger.info("Metrics are at %s/metrics", url_of(sockets, settings))
    return HttpServer(with_site_policy(app, settings), context.async_llm.budget, settings, sockets)


def listen(
    service: Service,
    settings: ServerSettings,
    sockets: list[socket.socket],
    tls: ssl.SSLContext | None,
) -> None:
    """Returns after SIGTERM or SIGHUP, once drained, or when the service has stopped it."""
    route_uvicorn_logs(settings)
    sys.setswitchinterval(SWITCH_SECONDS)
    start_listening(sockets, settings)
    loop = uvloop.new_event_loop()
    loop.set_exception_handler(log_loop_error)
    # Not `uvloop.run`, which after Ctrl-C would wait for every task and thread.
    loop.run_until_complete(_Lifecycle(service, settings).run(sockets, tls))


class _Lifecycle:
    def __init__(self, service: Service, settings: ServerSettings) -> None:
        self._service = service
        self._settings = settings
        self._is_stopping = asyncio.Event()
        self._deadline = float("inf")  # for open requests, once the server is stopping

    async def run(self, sockets: list[socket.socket], tls: ssl.SSLContext | None) -> None:
        service = self._service
        self._catch_signals()
        service.start(stop=lambda: self._stop(0))
        server = HttpServer(service.app, service.budget, self._settings, sockets, tls)
        logger.info("Serving %s at %s", service.title, url_of(sockets, self._settings))
        await self._is_stopping.wait()
        await server.stop_accepting()
        if server.num_open_requests and time.monotonic() < self._deadline:
            logger.info("Stopping once %d open requests have ended.", server.num_open_requests)
        while server.has_unfinished_replies and time.monotonic() < self._deadline:
            await asyncio.sleep(_POLL_SECONDS)
        service.fail_all("the server was shut down before this request ended.")
        farewell = time.monotonic() + _FAREWELL_SECONDS
        while server.has_unfinished_replies and time.monotonic() < farewell:
            await asyncio.sleep(_POLL_SECONDS)
        # What is left is a client that does not read, and its handler ends with its connection.
        server.abort_all()
        await asyncio.sleep(_POLL_SECONDS)

    def _catch_signals(self) -> None:
        """Ctrl-C stays the command line's, which ends everything at once."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._drain, signal.SIGTERM)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under `nohup`
            loop.add_signal_handler(signal.SIGHUP, self._drain, signal.SIGHUP)
        if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # as under a script's `&`
            loop.add_signal_handler(signal.SIGINT, self._stop, 0)

    def _drain(self, cause: signal.Signals) -> None:
        seconds = self._settings.shutdown_timeout
        logger.warning(
            "Got %s: shutting down. Open requests have %g s to end.", cause.name, seconds
        )
        self._stop(seconds)

    def _stop(self, grace_seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + grace_seconds)
        self._is_stopping.set()
