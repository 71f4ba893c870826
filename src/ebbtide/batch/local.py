"""Answers a job with one engine on this machine, and offers its metrics meanwhile."""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import Iterator

import uvicorn
import uvloop
from starlette.types import Receive, Scope, Send

from ebbtide.batch.job import Job
from ebbtide.batch.responder import Responder
from ebbtide.server import info_routes
from ebbtide.server.app import with_site_policy
from ebbtide.server.connection import Connection
from ebbtide.server.context import Context
from ebbtide.server.exchange import Exchange
from ebbtide.server.listeners import start_listening, url_of
from ebbtide.server.stats_log import log_stats_forever
from ebbtide.types.errors import EngineDeadError

logger = logging.getLogger(__name__)


def answer_locally(
    job: Job, max_inflight: int | None, metrics_sockets: list[socket.socket]
) -> None:
    with contextlib.closing(Responder(job.settings, job.today, max_inflight)) as responder:
        job.confirm(responder.facts)
        try:
            # Not `uvloop.run`, which after Ctrl-C would wait for every task and thread.
            uvloop.new_event_loop().run_until_complete(_answer(job, responder, metrics_sockets))
        except EngineDeadError as error:
            raise EngineDeadError(f"{error} Run the command again to resume.") from None


async def _answer(job: Job, responder: Responder, metrics_sockets: list[socket.socket]) -> None:
    context = responder.context
    beside = []
    if not context.settings.disable_log_stats:
        beside.append(asyncio.create_task(log_stats_forever(context.gateway)))
    if metrics_sockets:
        start_listening(metrics_sockets, context.settings)
        beside.append(asyncio.create_task(_MetricsServer(context).serve(metrics_sockets)))
        logger.info("Metrics are at %s/metrics", url_of(metrics_sockets, context.settings))
    try:
        await responder.answer_in_order(job.requests, job.write)
    finally:
        for task in beside:
            task.cancel()
        await asyncio.gather(*beside, return_exceptions=True)


class _MetricsServer(uvicorn.Server):
    """Every path gives the metrics, as with Prometheus's own little server."""

    def __init__(self, context: Context) -> None:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            exchange = Exchange(scope, receive, send, context.settings)
            await exchange.answer_with(functools.partial(info_routes.metrics, context))

        super().__init__(
            uvicorn.Config(
                with_site_policy(app, context.settings),
                http=Connection,
                ws="none",
                lifespan="off",
                log_config=None,
                proxy_headers=False,
                server_header=False,
            )
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """A signal ends the job, not just this."""
        yield
