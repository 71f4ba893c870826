"""Ties the replicas of `ebbtide serve` to its process. A Serve application outlives its driver."""

import os
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray import serve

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
    started_serve: bool

    @classmethod
    def begin(cls) -> Self:
        """Starts Serve if the cluster has none, without HTTP proxies: the command listens."""
        try:
            ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
            started_serve = False
        except ValueError:
            started_serve = True
            options = {"runtime_env": {"env_vars": _QUIET_CONTROLLER}}
            serve.start(proxy_location="Disabled", controller_options=options)
        token = ray.util.placement_group([{f"node:{ray.util.get_node_ip_address()}": 0.001}])
        return cls(f"ebbtide-{os.urandom(4).hex()}", token, started_serve)

    def is_abandoned(self) -> bool:
        return bool(ray.util.placement_group_table(self.token).get("state", "REMOVED") == "REMOVED")

    def end(self) -> None:
        """Leaves the cluster as it was found."""
        if self.started_serve and set(serve.status().applications) <= {self.app_name}:
            serve.shutdown()
        else:
            serve.delete(self.app_name)
