"""Answers a job with one engine on this machine, and offers its metrics meanwhile."""

import asyncio
import contextlib
import socket

import uvloop

from ebbtide.batch.job import BatchJob
from ebbtide.batch.responder import Responder
from ebbtide.server.lifecycle import serve_metrics
from ebbtide.serving.stats_log import log_stats_forever
from ebbtide.types.errors import EngineDeadError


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
        server = serve_metrics(context, metrics_sockets)
    try:
        await responder.answer_in_order(job.requests, job.write)
    finally:
        if server is not None:
            await server.stop_accepting()
        for task in beside:
            task.cancel()
        await asyncio.gather(*beside, return_exceptions=True)
