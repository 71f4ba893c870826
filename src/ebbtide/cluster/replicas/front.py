"""The one endpoint before the replicas: sends each request to one of them, or to all."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ebbtide.cluster.replicas import stored
from ebbtide.cluster.replicas.balancer import Balancer, Route
from ebbtide.cluster.replicas.merging import merged_metrics, merged_reply
from ebbtide.cluster.replicas.prefixes import prefix_keys
from ebbtide.cluster.replicas.relay import Piece, Relayed
from ebbtide.config.layers import ServeSettings
from ebbtide.server import admin_routes as admin
from ebbtide.server import info_routes as info
from ebbtide.server import lora_routes as lora
from ebbtide.server import prometheus
from ebbtide.server.app import build_app
from ebbtide.server.errors import HttpError
from ebbtide.server.exchange import Exchange
from ebbtide.server.openai.responses import routes as responses
from ebbtide.server.routes import Operation, operations_for
from ebbtide.serving.memory.budget import RequestBudget
from ebbtide.serving.memory.workers import Workers
from ebbtide.types.errors import EngineDeadError

MAX_HELD_BYTES = 1 << 30  # of the open requests, which are kept in case their replica dies
_CALL_BYTES = 16 * 1024  # Ray's objects for a request
_INLINE_BYTES = 32 * 1024  # a larger body's keys are found in a thread
_ANSWER_SECONDS = 3.0  # /health and /metrics count a replica that takes longer as absent
_SEARCH_SECONDS = 30.0  # for the replica that stores a response
# A request may be what killed its replica, so it gets one more and not all of them.
_ATTEMPTS = 2

_FOR_ALL = (
    *(admin.reset_prefix_cache, admin.start_profile, admin.stop_profile),
    *(admin.sleep, admin.wake_up, admin.is_sleeping),
)
_REFUSED = (
    *(admin.add_model, admin.remove_model, admin.set_memory_limit),
    *(admin.load_model, admin.unload_model),
    *(lora.load_adapter, lora.unload_adapter),
)

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


class ReplicaLostError(EngineDeadError):
    def __init__(self) -> None:
        super().__init__("the replica that held this request has died. Send the request again.")


class Replicas(Protocol):
    """The way to the replicas. A call raises ReplicaLostError if its replica dies."""

    def ask_one(self, request: Relayed, route: Route) -> AsyncGenerator[Piece]:
        """Waits while there is no replica. Closing the generator cancels the request there."""

    async def ask_all(self, request: Relayed) -> Sequence[Coroutine[Any, Any, Piece]]:
        """A whole reply from each running replica."""


class Front(Collector):
    """A `Service`, and the collector of the router's own metrics."""

    def __init__(self, settings: ServeSettings, replicas: Replicas) -> None:
        self._replicas = replicas
        self._balancer = Balancer(settings.cluster.routing_policy)
        self._reads_prompts = settings.cluster.routing_policy == "prefix" and any(
            model.cache.enable_prefix_caching for model in settings.models
        )
        self._first_names: dict[str | None, str] = {
            name: model.names[0] for model in settings.models for name in model.names
        }
        for model in settings.models:  # an adapter shares no prefix with its base
            self._first_names |= {module.name: module.name for module in model.lora.modules}
        self._first_names[None] = settings.models[0].names[0]
        # Only a replica knows whether its model has a tower, and checks the size again.
        may_take_images = any(model.multimodal.takes_images for model in settings.models)
        self._most_body_bytes = settings.server.most_body_bytes(may_take_images)
        self.budget = RequestBudget.fixed(max(MAX_HELD_BYTES, 4 * self._most_body_bytes))
        self._workers = Workers(self.budget)
        self._open: set[asyncio.Timeout] = set()
        self._farewell = ""
        self._num_answering = 0  # at the last scrape
        self._lost = {"moved": 0, "failed": 0}
        operations = operations_for(settings.server, settings.models[0].profile)
        self.app = build_app(settings.server, operations, self._perform)
        names = ", ".join(model.names[0] for model in settings.models)
        self.title = f"{names} on Ray"

    def start(self, stop: Callable[[], None]) -> None:
        """Nothing here stops the server: Ray Serve replaces a replica that has died."""

    def fail_all(self, reason: str) -> None:
        self._farewell = reason
        for deadline in self._open:
            if not deadline.expired():
                deadline.reschedule(0)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("ebbtide:replicas", "Replicas that answer.", self._num_answering)
        for name, help, label, counts in (
            ("ebbtide:router_choices", "Choices of a replica.", "reason", self._balancer.reasons),
            ("ebbtide:router_lost_requests", "Their replica died.", "outcome", self._lost),
        ):
            family = CounterMetricFamily(name, help, labels=[label])
            for value, count in counts.items():
                family.add_metric([value], count)
            yield family

    async def _perform(self, operation: Operation, exchange: Exchange) -> None:
        try:
            async with asyncio.timeout(None) as deadline:
                self._open.add(deadline)
                await self._dispatch(operation, exchange)
        except TimeoutError:
            if not deadline.expired():
                raise
            raise EngineDeadError(self._farewell) from None
        finally:
            self._open.discard(deadline)

    async def _dispatch(self, operation: Operation, exchange: Exchange) -> None:
        if operation.handler in _REFUSED:
            raise HttpError(
                400,
                f"{operation.method} {operation.path} is not supported with replicas: one that "
                "starts later would not have the change. Deploy again with the new settings.",
                code="unsupported_with_replicas",
            )
        if operation.handler is info.health:
            await self._health(Relayed.of(operation, exchange), exchange)
        elif operation.handler is info.metrics:
            await self._metrics(Relayed.of(operation, exchange), exchange)
        elif operation.handler in _FOR_ALL:
            await self._tell_all(operation, exchange)
        elif operation.handler in (responses.retrieve, responses.delete):
            await self._ask_holder(Relayed.of(operation, exchange), exchange)
        else:
            exchange.account.charge("call", _CALL_BYTES)
            exchange.most_body_bytes = self._most_body_bytes
            request = Relayed.of(operation, exchange, bytes(await exchange.read_body()))
            if operation.handler is responses.create:
                request = await self._with_stored_items(request, exchange)
            keys = await self._keys_of(request, exchange.tenant) if operation.streams else []
            with contextlib.closing(self._balancer.route(keys)) as route:
                await self._forward(request, route, _Reply(exchange))

    async def _keys_of(self, request: Relayed, tenant: str | None) -> list[int]:
        if not self._reads_prompts:
            return []
        work = functools.partial(prefix_keys, request.body, self._first_names, tenant)
        return await self._read(len(request.body), work)

    async def _read(self, num_bytes: int, work: Callable[[], Result]) -> Result:
        return work() if num_bytes <= _INLINE_BYTES else await self._workers.run(num_bytes, work)

    async def _with_stored_items(self, request: Relayed, exchange: Exchange) -> Relayed:
        body = request.body
        ids = await self._read(len(body), functools.partial(stored.ids_in, body))
        if not ids:
            return request
        recalled: stored.Recalled = {}
        num_bytes = len(body)
        asking = Relayed.of(stored.RECALL, exchange, msgspec.json.encode(ids))
        async with contextlib.aclosing(self._search(asking)) as pieces:
            async for piece in pieces:
                if piece.status != 200:
                    raise _error_in(piece)
                num_bytes += len(piece.body)
                await exchange.account.claim("recalled", 2 * num_bytes, "Name fewer stored items")
                recalled |= stored.recalled_in(piece.body)
                if recalled.keys() >= ids:
                    break
        # In a thread, which bounds its memory: a short body may name one item many times.
        work = functools.partial(stored.with_whole_input, body, recalled)
        whole = await self._workers.run(num_bytes, work)
        await exchange.account.claim("recalled", len(whole), "Name fewer stored items")
        return Relayed.of(stored.CREATE_FROM_WHOLE_INPUT, exchange, whole)

    async def _ask_holder(self, request: Relayed, exchange: Exchange) -> None:
        """For a stored response. The replicas that do not have it answer 404."""
        answer = None
        async with contextlib.aclosing(self._search(request)) as pieces:
            async for piece in pieces:
                if answer is None or piece.status != 404:
                    answer = piece
                if piece.status == 200:
                    break
        if answer is None:
            raise EngineDeadError("no replica is running.")
        exchange.account.charge("response", len(answer.body))
        await _Reply(exchange).write(answer)

    async def _search(self, request: Relayed) -> AsyncGenerator[Piece]:
        """Each replica's reply as it comes, so that a hung one holds up only what it may have."""
        async with self._answers(request) as tasks:
            pending = set(tasks)
            while pending:
                done, pending = await asyncio.wait(
                    pending, timeout=_SEARCH_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                if not done:
                    raise EngineDeadError("a replica that may store the response does not answer.")
                for task in done:
                    if piece := task.result():
                        yield piece

    async def _forward(self, request: Relayed, route: Route, reply: "_Reply") -> None:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                async with contextlib.aclosing(self._replicas.ask_one(request, route)) as pieces:
                    async for piece in pieces:
                        if piece.is_last:
                            route.close()  # a slow client is no load on the replica
                        await reply.write(piece)
                return
            except ReplicaLostError:
                if reply.has_data or attempt == _ATTEMPTS:
                    self._lost["failed"] += 1
                    raise
                self._lost["moved"] += 1
                route.shun()

    @contextlib.asynccontextmanager
    async def _answers(self, request: Relayed) -> AsyncGenerator[list[asyncio.Task[Piece | None]]]:
        """A task for each replica, which gives None if it dies."""

        async def unless_lost(answer: Coroutine[Any, Any, Piece]) -> Piece | None:
            with contextlib.suppress(ReplicaLostError):
                return await answer
            return None

        answers = await self._replicas.ask_all(request)
        tasks = [asyncio.create_task(unless_lost(answer)) for answer in answers]
        try:
            yield tasks
        finally:
            for task in tasks:
                task.cancel()

    async def _health(self, request: Relayed, exchange: Exchange) -> None:
        async with self._answers(request) as tasks:
            with contextlib.suppress(TimeoutError):
                for answer in asyncio.as_completed(tasks, timeout=_ANSWER_SECONDS):
                    if (piece := await answer) and piece.status == 200:
                        return await _Reply(exchange).write(piece)
        raise EngineDeadError("no replica is running and healthy.")

    async def _metrics(self, request: Relayed, exchange: Exchange) -> None:
        async with self._answers(request) as tasks:
            if tasks:
                await asyncio.wait(tasks, timeout=_ANSWER_SECONDS)
            pieces = [task.result() for task in tasks if task.done()]
        bodies = [piece.body for piece in pieces if piece and piece.status == 200]
        self._num_answering = len(bodies)
        body = merged_metrics([generate_latest(self), *bodies])
        await exchange.reply_parts([body], prometheus.CONTENT_TYPE)

    async def _tell_all(self, operation: Operation, exchange: Exchange) -> None:
        async with self._answers(Relayed.of(operation, exchange)) as tasks:
            pieces = [piece for piece in await asyncio.gather(*tasks) if piece]
        if not pieces:
            raise EngineDeadError("no replica is running.")
        if operation.handler is admin.reset_prefix_cache and pieces[0].status == 200:
            self._balancer.forget_prefixes()
        if refusals := [piece for piece in pieces if piece.status != 200]:
            await _Reply(exchange).write(refusals[0])
        else:
            await exchange.reply(merged_reply(operation.reply, [piece.body for piece in pieces]))


class _Cause(msgspec.Struct):
    message: str
    param: str | None = None
    code: str | None = None


class _Refusal(msgspec.Struct):
    """What the errors of all protocols have in common."""

    error: _Cause


def _error_in(piece: Piece) -> HttpError:
    error = msgspec.json.decode(piece.body, type=_Refusal).error
    return HttpError(piece.status, error.message, param=error.param, code=error.code)


class _Reply:
    """Writes pieces to the client. Until it `has_data`, another replica's reply may follow."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._is_stream = False  # and its headers have gone out
        self.has_data = False

    async def write(self, piece: Piece) -> None:
        exchange = self._exchange
        if piece.headers and not self._is_stream:
            self._is_stream = piece.is_stream
            await exchange.start(piece.status, piece.headers)
        elif piece.headers and not piece.is_stream:
            # The second replica refuses what the first took.
            raise _error_in(piece)
        if not self.has_data:
            keep_alive = exchange.protocol.framing.keep_alive()
            self.has_data = not self._is_stream or bool(piece.body.replace(keep_alive, b""))
        if piece.body or piece.is_last:
            await exchange.write(piece.body, more=not piece.is_last)
