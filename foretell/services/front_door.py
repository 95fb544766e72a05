"""The one public gRPC port: routes by service name, and adds health checks and reflection."""

import asyncio
import importlib
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from foretell.api.errors import UnavailableError
from foretell.api.wire import MAX_MESSAGE_BYTES, NAME_KEY
from foretell.services import broadcast, tunnel
from foretell.services.config import LOOPBACK, join_address
from foretell.services.relay import Context, Relay, Upstream
from foretell.services.tunnel import About, Route

_PROBE_SECONDS = 2.0
_WATCH_SECONDS = 2.0

_SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Pings find clients that vanished without closing, which would hold their slots for ever.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)
_PROXY_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", tunnel.MAX_BATCH_BYTES),
    ("grpc.max_reconnect_backoff_ms", 1_000),
)


class FrontDoor(grpc.GenericRpcHandler):
    def __init__(self, routes: Mapping[str, Sequence[Route]], proxy_address: str) -> None:
        """`routes` are keyed by application; `proxy_address` is that of Serve's gRPC proxy."""
        self._routes = {route.service: (name, route) for name in routes for route in routes[name]}
        self._about: dict[str, About] = {}
        self.broadcast = broadcast.Broadcast()
        self._channel = grpc.aio.insecure_channel(proxy_address, _PROXY_OPTIONS)
        self._carry: grpc.aio.StreamStreamMultiCallable[bytes, bytes]
        self._carry = self._channel.stream_stream(tunnel.METHOD)
        self._server = grpc.aio.server(handlers=[self], options=_SERVER_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(_Health(self), self._server)
        for _, route in self._routes.values():
            importlib.import_module(route.stubs)  # puts its descriptors where reflection looks
        names = [*self._routes, health_pb2.DESCRIPTOR.services_by_name["Health"].full_name]
        reflection.enable_server_reflection([*names, reflection.SERVICE_NAME], self._server)

    async def start(self, address: str) -> str:
        """Returns a second address, on loopback, for the gateway."""
        try:
            self._server.add_insecure_port(address)
        except RuntimeError:
            raise UnavailableError(f"cannot listen on {address}: the port is in use") from None
        inner = self._server.add_insecure_port(join_address(LOOPBACK, 0))
        await self._server.start()
        return join_address(LOOPBACK, inner)

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        """On the wire every shape of call is a stream of messages each way, so one handler fits all."""
        path = handler_call_details.method
        service, _, method = path.removeprefix("/").partition("/")
        if service not in self._routes or not (method.isascii() and method.isidentifier()):
            return None
        application, route = self._routes[service]

        async def relay(_: object, context: Context) -> None:
            name = dict(handler_call_details.invocation_metadata).get(NAME_KEY)
            tap = partial(self.broadcast.publish, str(name)) if name and path == broadcast.METHOD else None
            await Relay(context, self._dial(application, path), route.patient.get(method), tap).run()

        return grpc.stream_stream_rpc_method_handler(relay)

    async def readiness(self, service: str = "") -> dict[str, bool]:
        """For `service`, or for all, whether a replica answers. Replicas answer only once they are warm."""
        services = {name: route[0] for name, route in self._routes.items() if service in ("", name)}
        applications = [*{*services.values()}]
        found = dict(zip(applications, await asyncio.gather(*map(self._probe, applications)), strict=True))
        return {name: found[application] is not None for name, application in services.items()}

    async def about(self, application: str) -> About | None:
        """As a replica last said. None if none has answered yet."""
        return self._about.get(application) or await self._probe(application)

    async def _probe(self, application: str) -> About | None:
        call = self._dial(application, tunnel.PROBE, timeout=_PROBE_SECONDS)
        try:
            (replies,) = [tunnel.Replies.unpack(data) async for data in call]
        except grpc.aio.AioRpcError:
            return None
        finally:
            call.cancel()
        self._about[application] = About.unpack(replies.messages[0])
        return self._about[application]

    def _dial(self, application: str, method: str, timeout: float | None = None) -> Upstream:
        metadata = (("application", application), (tunnel.METHOD_KEY, method))
        return self._carry(metadata=metadata, timeout=timeout)


class _Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """`grpc.health.v1`. The empty name stands for the whole server."""

    def __init__(self, front_door: FrontDoor) -> None:
        self._front_door = front_door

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

    async def _check(self, service: str) -> Any:
        ready = await self._front_door.readiness(service)
        status = "SERVICE_UNKNOWN" if not ready else "SERVING" if all(ready.values()) else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=status)
