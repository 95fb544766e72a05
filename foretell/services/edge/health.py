"""Which applications answer, and `grpc.health.v1`."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from foretell.services import tunnel
from foretell.services.edge.relay import Context, Upstream
from foretell.services.tunnel import About

SERVICE = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
LIVENESS = "liveness"

_PROBE_SECONDS = 2.0
_WATCH_SECONDS = 2.0


class Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """A name is a service's, an application's, `liveness`, or empty for the whole server."""

    def __init__(self, services: Mapping[str, str], dial: Callable[..., Upstream]) -> None:
        """`services` gives each one's application."""
        self._services, self._dial = services, dial
        self._about: dict[str, About] = {}
        self._probes: dict[str, asyncio.Task[About | None]] = {}

    async def readiness(self, name: str = "") -> dict[str, bool]:
        """By service, whether a replica answers. Replicas answer only once they are warm."""
        services = {
            service: owner for service, owner in self._services.items() if name in ("", service, owner)
        }
        owners = [*{*services.values()}]
        found = dict(zip(owners, await asyncio.gather(*map(self.ask, owners)), strict=True))
        return {service: found[owner] is not None for service, owner in services.items()}

    async def about(self, application: str) -> About | None:
        """As a replica last said. None if none has answered yet."""
        return self._about.get(application) or await self.ask(application)

    async def ask(self, application: str) -> About | None:
        """Anyone may check health, so checks that overlap share one probe."""
        if application not in self._probes or self._probes[application].done():
            self._probes[application] = asyncio.create_task(self._probe(application))
        return await asyncio.shield(self._probes[application])

    async def _probe(self, application: str) -> About | None:
        call = self._dial(application, tunnel.PROBE, timeout=_PROBE_SECONDS)
        try:
            (replies,) = [tunnel.Replies.unpack(data) async for data in call]
        except (grpc.aio.AioRpcError, ValueError):
            return None
        finally:
            call.cancel()
        self._about[application] = About.unpack(replies.messages[0])
        return self._about[application]

    async def Check(self, request: Any, context: Context) -> Any:
        response = await self._check(request.service)
        if response.status == response.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the server has no such service")
        return response

    async def Watch(self, request: Any, context: Context) -> AsyncIterator[Any]:
        previous = None
        while True:
            response = await self._check(request.service)
            if response != previous:
                yield response
            previous = response
            await asyncio.sleep(_WATCH_SECONDS)

    async def _check(self, name: str) -> Any:
        ready = {name: True} if name == LIVENESS else await self.readiness(name)
        status = "SERVICE_UNKNOWN" if not ready else "SERVING" if all(ready.values()) else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=status)
