"""One replica: a Ray actor that does a server's HTTP work, with the engine as its child process."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from ray import serve

from ebbtide.cluster.replicas.relay import Piece, Relayed, pieces_of_reply
from ebbtide.cluster.replicas.tenancy import WATCH_SECONDS, Tenancy
from ebbtide.cluster.shares import Share, own_node
from ebbtide.config.engine import EngineSettings, by_name
from ebbtide.config.layers import ServeSettings
from ebbtide.engine_core.process import EngineProcess
from ebbtide.io.logs import configure_logging
from ebbtide.server.context import Context
from ebbtide.server.lifecycle import SWITCH_SECONDS
from ebbtide.serving.async_llm import AsyncLLM
from ebbtide.serving.stats_log import log_stats_forever
from ebbtide.serving.watchdog import end_engine_if_stuck
from ebbtide.types.errors import EbbtideError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplicaSpec:
    settings: ServeSettings
    share: Share
    folder: str  # where relative paths begin
    tenancy: Tenancy | None


class Replica:
    _context: Context | None = None  # until the models are loaded

    async def __init__(self, spec: ReplicaSpec) -> None:  # type: ignore[misc]
        with contextlib.suppress(OSError):  # this node may have no such folder
            os.chdir(spec.folder)
        configure_logging()
        sys.setswitchinterval(SWITCH_SECONDS)
        self._tasks = [asyncio.create_task(self._watch_owner(spec.tenancy))] if spec.tenancy else []
        node = own_node()
        models = [_seeded(spec.share.applied_to(model, node)) for model in spec.settings.models]
        with spec.share.placement(serve.get_replica_context().rank.local_rank, models[0]).bound():
            process = EngineProcess(by_name(models), serving=True)
        try:
            async_llm = await asyncio.to_thread(AsyncLLM, process, models)
        except EbbtideError as error:
            logger.error("Replica %d cannot start: %s", _rank(), error)
            raise
        self._context = Context(dataclasses.replace(spec.settings, models=tuple(models)), async_llm)
        async_llm.on_death = lambda: _give_up(str(async_llm.client.death))
        async_llm.client.attach()
        # Serve would wait for a stuck engine's requests before it stopped the replica.
        watch = end_engine_if_stuck(async_llm.client, spec.settings.server.stall_timeout)
        self._tasks.append(asyncio.create_task(watch))
        if not spec.settings.server.disable_log_stats:
            self._tasks.append(asyncio.create_task(log_stats_forever(async_llm)))

    async def answer(self, request: Relayed, route: None = None) -> AsyncGenerator[Piece]:
        assert self._context is not None
        async with contextlib.aclosing(pieces_of_reply(self._context, request)) as pieces:
            async for piece in pieces:
                yield piece

    async def answer_whole(self, request: Relayed) -> Piece:
        assert self._context is not None
        self._context.replica = _rank()  # it may change when others stop
        pieces = [piece async for piece in self.answer(request)]
        return pieces[0]._replace(body=b"".join(piece.body for piece in pieces), is_last=True)

    async def check_health(self) -> None:
        """Serve replaces a replica that fails this or does not answer it."""
        assert self._context is not None
        self._context.async_llm.client.check_progress(self._context.settings.stall_timeout)

    async def __del__(self) -> None:
        """Serve calls this once the open requests have ended."""
        if self._context is not None:
            self._context.async_llm.on_death = lambda: None
            self._context.async_llm.client.close()

    async def _watch_owner(self, tenancy: Tenancy) -> None:
        while not await asyncio.to_thread(tenancy.is_abandoned):
            await asyncio.sleep(WATCH_SECONDS)
        if self._context is not None:
            # Or Serve would wait for them.
            self._context.async_llm.fail_all("the server has ended.")


def _give_up(reason: str) -> None:
    """A replica dies with its engine, so that there is one kind of failure for the front."""
    logger.error("Replica %d stops, to be replaced: %s", _rank(), reason)
    os._exit(1)


def _rank() -> int:
    return int(serve.get_replica_context().rank.rank)


def _seeded(settings: EngineSettings) -> EngineSettings:
    """With one seed, the replicas would all give their n-th request the same random numbers."""
    model = settings.model
    if model.load_format == "dummy":
        return settings  # the seed makes the weights too
    return dataclasses.replace(
        settings, model=dataclasses.replace(model, seed=model.seed + _rank())
    )
