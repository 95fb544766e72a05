"""The Serve application that opens the two public ports. It is deployed like any other."""

import socket
from collections.abc import Sequence

from ray import serve

from foretell.client.client import AsyncClient
from foretell.services import ports
from foretell.services.adapters.models import Models
from foretell.services.config import APPLICATIONS, LOOPBACK, ServerOptions, join_address
from foretell.services.edge import gateway, routes
from foretell.services.edge.front_door import FrontDoor
from foretell.services.runtime import notices, replica

_FAREWELL_SECONDS = 2.0  # a stream tries to resume at least once a second


class Edge:
    async def __init__(self, options: ServerOptions, digests: Sequence[str], proxy_port: int) -> None:  # type: ignore[misc]
        self._grace = options.limits.drain_seconds + replica.FINALS_SECONDS
        with notices.fatal_errors():
            self._front_door = front_door = FrontDoor(options, digests, join_address(LOOPBACK, proxy_port))
            ip = ports.resolve(options.host)
            self._inner = inner = AsyncClient(await front_door.start(join_address(ip, options.grpc_port)))
            listener = ports.bind(ip, options.http_port)
            listener.listen(socket.SOMAXCONN)
            served = [name for name in options.applications if name in APPLICATIONS]
            app = routes.create(
                Models(served, inner, front_door.health.about, digests, options.defaults_of), front_door
            )
            self._gateway = gateway.start(app, listener, options, digests)

    async def check_health(self) -> None:
        """Serve replaces the replica if this raises."""
        if self._gateway.task.done():
            raise RuntimeError("the HTTP gateway stopped") from self._gateway.task.exception()

    async def __del__(self) -> None:
        """Serve awaits this as it stops the replica. The calls that are open may first get their finals."""
        if hasattr(self, "_gateway"):
            await self._front_door.stop(self._grace)
            await self._inner.close()  # The gateway's streams stop trying to resume, and say why.
            await self._gateway.finish(_FAREWELL_SECONDS)


def build(options: ServerOptions, digests: Sequence[str], proxy_port: int, node_ip: str) -> serve.Application:
    """Each replica relays to the Serve proxy of its own node, which listens on `proxy_port`."""
    resources = {f"node:{node_ip}": 0.001} if options.front_doors == 1 else {}
    deployment = serve.deployment(
        num_replicas=options.front_doors,
        ray_actor_options={"num_cpus": 0, "resources": resources},
        max_replicas_per_node=1,
        max_constructor_retry_count=3,
        graceful_shutdown_timeout_s=options.limits.drain_seconds + replica.FINALS_SECONDS + _FAREWELL_SECONDS,
        graceful_shutdown_wait_loop_s=0.2,
    )(Edge)
    return deployment.bind(options, digests, proxy_port)
