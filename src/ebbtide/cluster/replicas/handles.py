"""Calls the replicas through Ray Serve's handle, and turns its failures into ours."""

from collections.abc import AsyncGenerator, Awaitable, Coroutine
from typing import Any

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from ebbtide.cluster.replicas.balancer import Route
from ebbtide.cluster.replicas.front import ReplicaLostError
from ebbtide.cluster.replicas.relay import Piece, Relayed
from ebbtide.types.errors import EngineDeadError, OverloadedError


class ServeReplicas:
    def __init__(self, handle: DeploymentHandle) -> None:
        self._handle = handle
        self._streams = handle.options(method_name="answer", stream=True)

    async def ask_one(self, request: Relayed, route: Route) -> AsyncGenerator[Piece]:
        response = self._streams.remote(request, route=route)
        is_over = False
        try:
            while not is_over:
                piece = await _piece_of(anext(response))
                is_over = piece.is_last
                yield piece
        except DeploymentUnavailableError:
            raise EngineDeadError("the replicas cannot start. See Ray Serve's log.") from None
        except BackPressureError:
            raise OverloadedError("Ray Serve's queue is full. Retry shortly.") from None
        finally:
            if not is_over:
                response.cancel()

    async def ask_all(self, request: Relayed) -> list[Coroutine[Any, Any, Piece]]:
        try:
            # The public method gives all the results or none, so one hung replica would hide all.
            broadcast = self._handle.broadcast("answer_whole", request)
            results = await broadcast._fetch_replica_results_async()
        except DeploymentUnavailableError:
            return []
        return [_piece_of(result.get_async()) for result in results]


async def _piece_of(answer: Awaitable[Piece]) -> Piece:
    try:
        return await answer
    except RayTaskError:
        raise  # a fault of the replica's code, which another replica would repeat
    except (RayError, StopAsyncIteration):  # the actor has died, or the node that held the piece
        raise ReplicaLostError from None
