"""The Serve application that opens the two public ports. It is deployed like any other."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from foretell.client.client import AsyncClient
from foretell.services import ports
from foretell.services.adapters.models import Models
from foretell.services.apps.servicer import FINALS_SECONDS
from foretell.services.config import APPLICATIONS, ServerOptions, join_address
from foretell.services.edge import gateway, routes
from foretell.services.edge.front_door import FrontDoor
from foretell.services.runtime import notices, patches

_FAREWELL_SECONDS = 2.0  # a stream tries to resume at least once a second
_DISCOVERY_SECONDS = 2.0


class Edge:
    async def __init__(self, options: ServerOptions, digests: Sequence[str]) -> None:  # type: ignore[misc]
        self._grace, self._handles = options.limits.drain_seconds + FINALS_SECONDS, dict[str, Any]()
        with notices.fatal_errors():
            patches.bind_to_node()
            self._front_door = front_door = FrontDoor(options, digests, self._discover)
            ip = ports.resolve(options.host)
            self._inner = inner = AsyncClient(await front_door.start(join_address(ip, options.grpc_port)))
            served = {name: pool for name, pool in front_door.pools.items() if name in APPLICATIONS}
            app = routes.create(
                Models(served, inner, digests, options.defaults_of, options.observation), front_door
            )
            self._gateway = gateway.start(app, ports.bind(ip, options.http_port), options, digests)

    async def _discover(self, application: str) -> list[tuple[str, str]]:
        """Ask the replicas that Serve is running where they listen."""
        found = []
        with contextlib.suppress(RayError, RayServeException, TimeoutError):  # There is none at present.
            if application not in self._handles:
                self._handles[application] = await asyncio.to_thread(serve.get_app_handle, application)
            response = self._handles[application].broadcast("contact")
            found = await response.results_async(timeout_s=_DISCOVERY_SECONDS, return_exceptions=True)
        return [contact for contact in found if isinstance(contact, tuple)]

    async def find_replicas(self) -> None:
        """Returns once every application can be called."""
        for pool in self._front_door.pools.values():
            await pool.wait(None)
        await self._front_door.publish_health()

    async def check_health(self) -> None:
        """Serve replaces the replica if this raises."""
        for task in (self._gateway.task, *self._front_door.tasks):
            if task.done():
                raise RuntimeError("a task of the front door stopped") from task.exception()

    async def __del__(self) -> None:
        """Serve awaits this as it stops the replica. The calls that are open may first get their finals."""
        if hasattr(self, "_gateway"):
            await self._front_door.stop(self._grace)
            await self._inner.close()  # The gateway's streams stop trying to resume, and say why.
            await self._gateway.finish(_FAREWELL_SECONDS)


def build(options: ServerOptions, digests: Sequence[str], node_ip: str) -> serve.Application:
    """A single front door goes on the node at `node_ip`."""
    resources = {f"node:{node_ip}": 0.001} if options.front_doors == 1 else {}
    deployment = serve.deployment(
        num_replicas=options.front_doors,
        ray_actor_options={"num_cpus": 0, "resources": resources},
        max_replicas_per_node=1,
        max_constructor_retry_count=3,
        graceful_shutdown_timeout_s=options.limits.drain_seconds + FINALS_SECONDS + _FAREWELL_SECONDS,
        graceful_shutdown_wait_loop_s=0.2,
    )(Edge)
    return deployment.bind(options, digests)
