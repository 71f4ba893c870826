"""Ray Serve's hook for choosing a replica. It runs in the caller, and asks the call's `Route`."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class RouteFollower(RequestRouter):  # type: ignore[misc]
    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or a refusal is retried in a spin
        route = pending_request.kwargs.get("route")
        if route is None:
            return [candidate_replicas]  # Serve takes the least loaded
        by_name = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        return [[by_name[route.choose(by_name)]]]
