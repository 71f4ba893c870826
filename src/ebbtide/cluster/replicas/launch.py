"""`ebbtide serve -dp N`: deploys the replicas, and listens for them in this process."""

import logging
import re
import socket
from collections.abc import Callable

from ebbtide.config.layers import ServeSettings
from ebbtide.distributed.ray_session import ray_session
from ebbtide.server.http.tls import tls_context
from ebbtide.types.errors import EbbtideError, ModelLoadError, SettingsError

# Serve hands back a replica's error only as the text of its traceback.
_OWN_ERROR = re.compile(r"^ebbtide\.types\.errors\.(\w+): (.*)$", re.MULTILINE)


def serve_replicas(
    settings: ServeSettings, sockets: list[socket.socket], release_address: Callable[[], None]
) -> None:
    """Returns after SIGTERM, once drained and with the replicas gone."""
    tls = tls_context(settings.server)
    with ray_session("--data-parallel-size", settings.cluster.ray_address) as is_private:
        from ray import serve

        from ebbtide.cluster.replicas.deployment import bind_replicas, check_deployment
        from ebbtide.cluster.replicas.front import Front
        from ebbtide.cluster.replicas.handles import ServeReplicas
        from ebbtide.cluster.replicas.tenancy import Tenancy
        from ebbtide.server.lifecycle import listen

        check_deployment(settings, can_grow=not is_private)
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        tenancy = Tenancy.begin()
        try:
            if not is_private:
                tenancy.insure()
            replicas = bind_replicas(settings, None if is_private else tenancy)
            try:
                handle = serve.run(replicas, name=tenancy.app_name, route_prefix=None)
            except RuntimeError as failure:
                status = serve.status().applications.get(tenancy.app_name)
                messages = [each.message for each in status.deployments.values()] if status else []
                raise _cause_in("\n".join([str(failure), *messages])) from None
            listen(Front(settings, ServeReplicas(handle)), settings.server, sockets, tls)
        finally:
            release_address()  # what follows is slow, and a successor may want the address
            if not is_private:  # a private cluster ends with all that is on it
                tenancy.end()


def _cause_in(report: str) -> EbbtideError:
    if found := _OWN_ERROR.findall(report):
        kind, message = found[-1]
        return SettingsError(message) if kind == "SettingsError" else ModelLoadError(message)
    return ModelLoadError(f"the replicas did not start: {report.strip().splitlines()[-1]}")
