"""`ebbtide serve`: claims the address, starts the engine, and only then imports the server."""

import argparse
import contextlib
import os
import socket

from ebbtide.config.cluster import NOT_WITH_REPLICAS, ClusterSettings
from ebbtide.config.engine import by_name
from ebbtide.config.keys import with_keys
from ebbtide.config.layers import ServeSettings
from ebbtide.config.parsing.arguments import add_serve_arguments, read_server_of_any_models
from ebbtide.config.parsing.checking import flag_of, notice
from ebbtide.engine_core.process import EngineProcess
from ebbtide.platform.imports import without_gc
from ebbtide.server.http.sockets import bound_sockets, raise_open_file_limit
from ebbtide.types.errors import SettingsError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_serve_arguments(parser)


def run(args: argparse.Namespace) -> int:
    settings = with_keys(read_server_of_any_models(args))
    _check_folders(settings)
    raise_open_file_limit()
    with contextlib.ExitStack() as address:
        sockets = address.enter_context(bound_sockets(settings.server))
        if _needs_replicas(settings):
            from ebbtide.cluster.replicas.launch import serve_replicas

            serve_replicas(settings, sockets, address.close)
        else:
            _serve_one_engine(settings, sockets)
    return 0


def _check_folders(settings: ServeSettings) -> None:
    for folder in settings.server.models_dir:
        if not os.path.isdir(os.path.expanduser(folder)):
            raise SettingsError(f"--models-dir {folder} is not a folder.")
    if settings.server.offers_models_on_demand and _needs_replicas(settings):
        raise SettingsError(NOT_WITH_REPLICAS)


def _needs_replicas(settings: ServeSettings) -> bool:
    """One replica is worth Ray only to be on the cluster that the user has named."""
    cluster = settings.cluster
    return cluster.most_replicas > 1 or (
        cluster.ray_address is not None and not settings.process.parallel.has_ranks_on_ray
    )


def _serve_one_engine(settings: ServeSettings, sockets: list[socket.socket]) -> None:
    for name in ("routing_policy", "data_parallel_size_local", "autoscaling_config"):
        if getattr(settings.cluster, name) not in (getattr(ClusterSettings, name), 1):
            notice(flag_of(name), "there is one engine, and --data-parallel-size asks for more")
    if settings.cluster.ray_address is not None:
        os.environ["RAY_ADDRESS"] = settings.cluster.ray_address  # the engine starts the ranks
    process = EngineProcess(by_name(settings.models), settings.process, serving=True)
    try:
        with without_gc():
            from ebbtide.server.lifecycle import serve

        serve(settings, sockets, process)
    finally:
        process.close()
