"""Ties the replicas of `ebbtide serve` to its process. A Serve application outlives its driver."""

import os
import threading
import time
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray.experimental import internal_kv

WATCH_SECONDS = 1.0

# Holds the id of a controller that one of these commands started. The last of them stops it.
_STARTED_KEY = "ebbtide-started-serve"
# Its own files keep its log, and a replica says why it cannot start or has stopped.
_QUIET_CONTROLLER = {
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
}


@dataclass(frozen=True)
class Tenancy:
    app_name: str
    # A placement group of next to nothing: Ray removes it when its job ends, however that happens.
    token: Any
    controller_id: bytes | None

    @classmethod
    def begin(cls) -> Self:
        """Starts Serve if the cluster has none, without HTTP proxies: the command listens."""
        from ray import serve

        if _controller_id() is None:
            options = {"runtime_env": {"env_vars": _QUIET_CONTROLLER}}
            serve.start(proxy_location="Disabled", controller_options=options)
            internal_kv._internal_kv_put(_STARTED_KEY, _controller_id())
        token = ray.util.placement_group([{f"node:{ray.util.get_node_ip_address()}": 0.001}])
        return cls(f"ebbtide-{os.urandom(4).hex()}", token, _controller_id())

    def insure(self) -> None:
        """Leaves an actor on the head node that will `end` this once the command has gone."""
        place = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
        ray.remote(_Janitor).options(lifetime="detached", **place).remote(self)

    def is_abandoned(self) -> bool:
        return bool(ray.util.placement_group_table(self.token).get("state", "REMOVED") == "REMOVED")

    def end(self) -> None:
        """Leaves the cluster as it was found. May be called more than once."""
        if _controller_id() != self.controller_id:
            return  # that Serve has ended, and any other is not ours to stop
        from ray import serve

        is_ours = internal_kv._internal_kv_get(_STARTED_KEY) == self.controller_id
        applications = set(serve.status().applications)
        if is_ours and applications <= {self.app_name}:
            serve.shutdown()
        elif self.app_name in applications:
            serve.delete(self.app_name)


class _Janitor:
    def __init__(self, tenancy: Tenancy) -> None:
        itself = ray.get_runtime_context().current_actor
        threading.Thread(target=self._watch, args=(tenancy, itself), daemon=True).start()

    def _watch(self, tenancy: Tenancy, itself: Any) -> None:
        try:
            while not tenancy.is_abandoned():
                time.sleep(WATCH_SECONDS)
            tenancy.end()
        finally:
            ray.kill(itself)


def _controller_id() -> bytes | None:
    try:
        controller = ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
    except ValueError:
        return None
    return bytes(controller._actor_id.binary())
