"""The Ray Serve application: `serve run ebbtide.cluster.app:build model=NAME`."""

import dataclasses
from typing import Any

from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Receive, Scope, Send

from ebbtide.cluster.replicas.deployment import QUIET_LOG, bind_replicas, most_open_requests
from ebbtide.cluster.replicas.front import Front
from ebbtide.cluster.replicas.handles import ServeReplicas
from ebbtide.config.keys import with_keys
from ebbtide.config.layers import ServeSettings, serve_settings_from
from ebbtide.config.parsing.checking import name_of
from ebbtide.io.logs import configure_logging
from ebbtide.server.http.asgi import Peer
from ebbtide.types.errors import SettingsError

_OF_THE_LISTENER = (
    *("host", "port", "uds", "uvicorn_log_level", "disable_uvicorn_access_log"),
    *("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"),
)


def build(args: dict[str, Any]) -> serve.Application:
    """`args` has the keys of `ebbtide serve`'s config file, such as `model` or `models`."""
    configure_logging()
    for name in map(name_of, args):
        if name in _OF_THE_LISTENER:
            raise SettingsError(
                f"{name} cannot be set for an application: Ray Serve's proxy listens. Use "
                "http_options in the Serve config file."
            )
        if name == "ray_address":
            raise SettingsError("ray_address cannot be set for an application. Use --address.")
    # A key in this process's environment would be missing from the ingress's.
    settings = with_keys(serve_settings_from(args))
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=most_open_requests(settings) * settings.cluster.most_replicas,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=settings.server.shutdown_timeout,
        logging_config=QUIET_LOG,
    )
    return ingress.bind(settings, bind_replicas(settings))


class Ingress:
    """The front, behind Serve's proxies."""

    def __init__(self, settings: ServeSettings, replicas: DeploymentHandle) -> None:
        configure_logging()
        # Which host names are answered depends on where the proxy listens. No public call says.
        host = _get_global_client().http_config.host
        server = dataclasses.replace(settings.server, host=host)
        self._front = Front(dataclasses.replace(settings, server=server), ServeReplicas(replicas))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return _Answerer(self._front)


class _Answerer:
    """A class, since uvicorn takes a bound method for an older kind of ASGI application."""

    def __init__(self, front: Front) -> None:
        self._front = front

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for phase in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{phase}.complete"})
        elif scope["type"] == "http":
            path = scope["path"].removeprefix(scope.get("root_path", ""))  # the route prefix
            # Serve itself cancels the handler of a client that has left.
            state = {"connection": Peer(self._front.budget)}
            scope = {**scope, "path": path, "root_path": "", "state": state}
            await self._front.app(scope, receive, send)
        else:
            await send({"type": "websocket.close"})
