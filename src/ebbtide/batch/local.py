"""Answers a job with one engine on this machine, and offers its metrics meanwhile."""

import asyncio
import contextlib
import functools
import logging
import socket

import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from ebbtide.batch.job import BatchJob
from ebbtide.batch.responder import Responder
from ebbtide.server import info_routes
from ebbtide.server.app import with_site_policy
from ebbtide.server.context import Context
from ebbtide.server.http.exchange import Exchange
from ebbtide.server.http.listener import HttpServer
from ebbtide.server.http.sockets import start_listening, url_of
from ebbtide.server.stats_log import log_stats_forever
from ebbtide.types.errors import EngineDeadError

logger = logging.getLogger(__name__)


def answer_locally(
    job: BatchJob, max_inflight: int | None, metrics_sockets: list[socket.socket]
) -> None:
    with contextlib.closing(Responder(job.settings, job.today, max_inflight)) as responder:
        job.confirm(responder.facts)
        try:
            # Not `uvloop.run`, which after Ctrl-C would wait for every task and thread.
            uvloop.new_event_loop().run_until_complete(_answer(job, responder, metrics_sockets))
        except EngineDeadError as error:
            raise EngineDeadError(f"{error} Run the command again to resume.") from None


async def _answer(
    job: BatchJob, responder: Responder, metrics_sockets: list[socket.socket]
) -> None:
    context = responder.context
    beside, server = [], None
    if not context.settings.disable_log_stats:
        beside.append(asyncio.create_task(log_stats_forever(context.async_llm)))
    if metrics_sockets:
        start_listening(metrics_sockets, context.settings)
        budget = context.async_llm.budget
        server = HttpServer(_metrics_app(context), budget, context.settings, metrics_sockets)
        logger.info("Metrics are at %s/metrics", url_of(metrics_sockets, context.settings))
    try:
        await responder.answer_in_order(job.requests, job.write)
    finally:
        if server is not None:
            await server.stop_accepting()
        for task in beside:
            task.cancel()
        await asyncio.gather(*beside, return_exceptions=True)


def _metrics_app(context: Context) -> ASGIApp:
    """Every path gives the metrics, as with Prometheus's own little server."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, context.settings)
        await exchange.answer_with(functools.partial(info_routes.metrics, context))

    return with_site_policy(app, context.settings)
