"""Calls the replicas through Ray Serve's handle, and turns its failures into ours."""

from collections.abc import AsyncGenerator, Coroutine
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from ebbtide.cluster.balancer import Route
from ebbtide.cluster.front import ReplicaLostError
from ebbtide.cluster.relay import Piece, Relayed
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
                piece: Piece = await anext(response)
                is_over = piece.is_last
                yield piece
        except (RayActorError, StopAsyncIteration):
            raise ReplicaLostError from None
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
            return [_piece_of(result) for result in await broadcast._fetch_replica_results_async()]
        except DeploymentUnavailableError:
            return []


async def _piece_of(result: Any) -> Piece:
    try:
        piece: Piece = await result.get_async()
    except RayActorError:
        raise ReplicaLostError from None
    return piece
