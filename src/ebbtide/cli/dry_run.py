"""Resolves a server's settings as `ebbtide serve` would, from the models' configs alone."""

from ebbtide.config.layers import ServeSettings
from ebbtide.engine_core.resolution import Resolution, dry_run


def dry_run_server(served: ServeSettings) -> tuple[Resolution, int | None]:
    """With replicas, it is that of each, and the number of them on a machine like this one."""
    if served.cluster.most_replicas == 1:
        return dry_run(served.models), None
    from ebbtide.cluster.shares import Share, cluster_nodes

    share = Share.of(served.cluster, served.models[0], cluster_nodes())
    return dry_run([share.applied_to(model) for model in served.models]), share.per_node
