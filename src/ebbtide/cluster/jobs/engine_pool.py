"""A pool of Ray Data actors that each hold an engine. Jobs and users' pipelines both run on it."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import ray.data
from ray._raylet import IMPLICIT_RESOURCE_PREFIX

from ebbtide.batch.lines import Answer, BatchRequest
from ebbtide.batch.record import EngineFacts
from ebbtide.batch.responder import Responder
from ebbtide.cluster.shares import Share, own_node, passed_variables
from ebbtide.config.layers import ServeSettings
from ebbtide.io.logs import configure_logging
from ebbtide.serving.stats_log import log_stats_forever
from ebbtide.types.errors import EbbtideError, EngineDeadError

# A batch leaves its actor only when its slowest request has ended. The others keep the engine full.
BATCHES_PER_ENGINE = 8
ENGINE_RESTARTS = 2  # for one batch, which may itself be what kills the engine

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PoolPlan:
    """Made in the driver, whose folder it takes along."""

    settings: ServeSettings
    share: Share
    max_inflight: int | None
    today: datetime
    folder: str = field(default_factory=os.getcwd)

    @functools.cached_property
    def batch_rows(self) -> int:
        """As many as an engine runs at once, which may depend on a device that only a node has."""
        model = self.settings.models[0]
        if self.max_inflight is not None:
            return max(1, self.max_inflight // 2)
        if model.was_set("max_num_seqs"):
            return model.scheduler.max_num_seqs
        # Its process ends with it, and so leaves nothing on the device or in an engine's worker.
        task = ray.remote(max_calls=1, **self._reserved)(_max_num_seqs_on_node)
        try:
            return int(ray.get(task.remote(self)))
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, EbbtideError):
                raise error.cause from None
            raise

    @property
    def _reserved(self) -> dict[str, Any]:
        """Ray's options for what runs in an engine's place."""
        return {
            "num_cpus": self.share.num_cpus,
            "num_gpus": self.share.num_gpus,
            "runtime_env": {"env_vars": passed_variables()},
        }

    def apply(
        self, dataset: ray.data.Dataset, worker: type["EngineWorker"], batch_rows: int | None
    ) -> ray.data.Dataset:
        """Without `batch_rows`, each block is a batch."""
        pool = ray.data.ActorPoolStrategy(
            size=self.settings.cluster.data_parallel_size,
            max_tasks_in_flight_per_actor=BATCHES_PER_ENGINE,
            max_concurrent_calls_per_actor=BATCHES_PER_ENGINE,
        )
        # Every node has 1 of any resource with this prefix. CPUs alone would let a node take more
        # engines than it has parts of its memory for.
        place = f"{IMPLICIT_RESOURCE_PREFIX}ebbtide-{os.urandom(4).hex()}"
        return dataset.map_batches(
            worker,
            fn_constructor_args=(self,),
            batch_size=batch_rows,
            batch_format="pyarrow",
            compute=pool,
            resources={place: 1 / self.share.per_node},
            **self._reserved,
        )


def _max_num_seqs_on_node(plan: PoolPlan) -> int:
    from ebbtide.engine_core.resolution import dry_run

    with contextlib.suppress(OSError):  # another machine need not have it
        os.chdir(plan.folder)
    logging.getLogger("ebbtide").setLevel(logging.ERROR)  # the engines will give the same notices
    [final] = dry_run([plan.share.applied_to(plan.settings.models[0], own_node())]).settings
    return final.scheduler.max_num_seqs


class EngineWorker:
    """A subclass adds an asynchronous `__call__` that turns rows into requests and back.

    The engine starts with the first batch, so a model that cannot be loaded fails like any task.
    """

    def __init__(self, plan: PoolPlan) -> None:
        with contextlib.suppress(OSError):  # another machine need not have it
            os.chdir(plan.folder)
        configure_logging()
        self._plan = plan
        self._responder: Responder | None = None
        self._stats: asyncio.Task[None] | None = None

    async def answer(self, requests: Sequence[BatchRequest]) -> tuple[list[Answer], EngineFacts]:
        answers: list[Answer] = []

        def take(answer: Answer, rest: Iterable[bytes]) -> None:
            answers.append(answer._replace(line=answer.line + b"".join(rest)))

        restarts_left = ENGINE_RESTARTS
        while True:
            try:
                responder = self._live_responder()
                await responder.answer_in_order(requests[len(answers) :], take)
            except EngineDeadError as error:
                if not restarts_left:
                    raise
                restarts_left -= 1
                logger.warning("Running a batch again, because %s", error)
            else:
                return answers, responder.facts

    def _live_responder(self) -> Responder:
        """Blocks the event loop while the model loads, so only one batch starts an engine."""
        if self._responder is not None and self._responder.context.async_llm.client.death is None:
            return self._responder
        if self._responder is not None:
            self._responder.close()
        if self._stats is not None:
            self._stats.cancel()
        plan = self._plan
        engine = plan.share.applied_to(plan.settings.models[0], own_node())
        settings = dataclasses.replace(plan.settings, models=(engine,))
        self._responder = Responder(settings, plan.today, plan.max_inflight)
        if not settings.server.disable_log_stats:
            self._stats = asyncio.create_task(log_stats_forever(self._responder.context.async_llm))
        return self._responder
