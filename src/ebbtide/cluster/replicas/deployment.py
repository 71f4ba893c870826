"""Turns a server's settings into Ray Serve's deployment of its replicas."""

import logging
import os
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, RequestRouterConfig

from ebbtide.cluster.replicas.replica import Replica, ReplicaSpec
from ebbtide.cluster.replicas.router import RouteFollower
from ebbtide.cluster.replicas.tenancy import Tenancy
from ebbtide.cluster.shares import Share, cluster_nodes, passed_variables
from ebbtide.config.cluster import NOT_WITH_REPLICAS, ClusterSettings
from ebbtide.config.keys import without_keys
from ebbtide.config.layers import ServeSettings
from ebbtide.config.parsing.flag_parser import suggestion
from ebbtide.types.errors import SettingsError

TARGET_REQUESTS = 32  # open on each replica. Serve's own default of 2 would leave the batch empty.
_SPARE_CALLS = 1024  # beyond the models' queues, so that it is a replica's 429 that refuses
_HEALTH_PERIOD_SECONDS = 1.0  # it is how soon Serve notices a death

_REPLICA_VARIABLES = {
    # Serve would hand every chunk from one thread to another, through a queue with no bound.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_LOG_TO_STDERR": "1",  # the controller's 0 would swallow our own log
}
QUIET_LOG = {"log_level": "WARNING", "enable_access_log": False}

logger = logging.getLogger(__name__)


def most_open_requests(settings: ServeSettings) -> int:
    """On one replica."""
    return settings.server.max_num_queued_reqs * len(settings.models) + _SPARE_CALLS


def check_deployment(settings: ServeSettings, can_grow: bool) -> None:
    """Raises what `bind_replicas` would, before anything is started, and looks for room."""
    _scaling_options(settings.cluster)
    nodes = cluster_nodes()
    share = Share.of(settings.cluster, settings.models[0], nodes)
    wanted = settings.cluster.data_parallel_size
    share.check_room(wanted, nodes, ray.available_resources(), can_grow)


def bind_replicas(settings: ServeSettings, tenancy: Tenancy | None = None) -> serve.Application:
    if settings.server.offers_models_on_demand:
        raise SettingsError(NOT_WITH_REPLICAS)
    share = Share.of(settings.cluster, settings.models[0], cluster_nodes())
    logger.info("Starting replicas: %s", share)
    deployment = serve.deployment(
        Replica,
        **_scaling_options(settings.cluster),
        max_replicas_per_node=share.per_node,
        ray_actor_options={
            "num_cpus": share.num_cpus,
            "num_gpus": share.num_gpus,
            "runtime_env": {"env_vars": _REPLICA_VARIABLES | passed_variables()},
        },
        request_router_config=RequestRouterConfig(request_router_class=RouteFollower),
        max_ongoing_requests=most_open_requests(settings),
        health_check_period_s=_HEALTH_PERIOD_SECONDS,
        health_check_timeout_s=settings.server.stall_timeout,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=settings.server.shutdown_timeout,
        max_constructor_retry_count=1,  # only until one has started; restarts go on for ever
        logging_config=QUIET_LOG,
    )
    return deployment.bind(ReplicaSpec(without_keys(settings), share, os.getcwd(), tenancy))


def _scaling_options(cluster: ClusterSettings) -> dict[str, Any]:
    """Raises SettingsError for what Serve would refuse with a traceback, or drop in silence."""
    if cluster.autoscaling_config is None:
        return {"num_replicas": cluster.data_parallel_size}
    known = AutoscalingConfig.model_fields
    for key in cluster.autoscaling_config:
        if key not in known:
            raise SettingsError(
                f"autoscaling_config has the unknown key {key[:80]!r}{suggestion(key, known)}"
            )
    values = {"min_replicas": cluster.data_parallel_size, **cluster.autoscaling_config}
    values.setdefault("target_ongoing_requests", TARGET_REQUESTS)
    try:
        config = AutoscalingConfig(**values)
        first = max(cluster.data_parallel_size, config.min_replicas)
        return {"autoscaling_config": AutoscalingConfig(**{"initial_replicas": first} | values)}
    except ValueError as error:  # pydantic's
        [fault, *_] = error.errors()  # type: ignore[attr-defined]
        key = "".join(f"'s {part}" for part in fault["loc"][:1])
        raise SettingsError(f"autoscaling_config{key} is wrong: {fault['msg']}") from None
