"""The Serve application that opens the two public ports. It is deployed like any other."""

import importlib
import socket

from ray import serve

from foretell.client.aio import AsyncClient
from foretell.services import notices, ports
from foretell.services.config import APPLICATIONS, LOOPBACK, ServerOptions, join_address
from foretell.services.front_door import FrontDoor
from foretell.services.gateway import app as gateway
from foretell.services.gateway.models import Models


class Edge:
    async def __init__(self, options: ServerOptions, proxy_port: int) -> None:  # type: ignore[misc]
        routes = {name: importlib.import_module(path).ROUTES for name, path in options.applications.items()}
        with notices.fatal_errors():
            self._front_door = FrontDoor(routes, join_address(LOOPBACK, proxy_port))
            ip = ports.resolve(options.host)
            inner = await self._front_door.start(join_address(ip, options.grpc_port))
            listener = ports.bind(ip, options.http_port)
            listener.listen(socket.SOMAXCONN)
            served = [name for name in options.applications if name in APPLICATIONS]
            models = Models(served, AsyncClient(inner), self._front_door.about)
            app = gateway.create(models, self._front_door.broadcast, self._front_door.readiness)
            self._gateway = gateway.start(app, listener)

    async def check_health(self) -> None:
        """Serve replaces the replica if this raises."""
        if self._gateway.done():
            raise RuntimeError("the HTTP gateway stopped") from self._gateway.exception()


def build(options: ServerOptions, proxy_port: int) -> serve.Application:
    """Each replica relays to the Serve proxy of its own node, which listens on `proxy_port`."""
    deployment = serve.deployment(
        ray_actor_options={"num_cpus": 0}, max_replicas_per_node=1, max_constructor_retry_count=1
    )(Edge)
    return deployment.bind(options, proxy_port)
