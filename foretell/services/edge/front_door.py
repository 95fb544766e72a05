"""The one public gRPC port: checks keys, forwards each call to a replica, and has health and reflection."""

import asyncio
import importlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from foretell.api.errors import AuthenticationError, ForetellError, UnavailableError
from foretell.api.options import check_stream_name
from foretell.api.status import Status
from foretell.api.wire import NAME_KEY, STREAM_ID_KEY
from foretell.services import access, hop
from foretell.services.config import LOOPBACK, ServerOptions, join_address
from foretell.services.edge import broadcast, trace
from foretell.services.edge.metrics import Metrics
from foretell.services.edge.names import StreamNames
from foretell.services.edge.pool import Pool
from foretell.services.edge.relay import Relay, Route, Taps

logger = logging.getLogger(__name__)

Discover = Callable[[str], Awaitable[Iterable[tuple[str, str]]]]
"""Gives the address and the secret of each replica of an application."""


class FrontDoor(grpc.aio.ServerInterceptor):
    def __init__(self, options: ServerOptions, key_digests: Sequence[str], discover: Discover) -> None:
        self._options, self._digests = options, key_digests
        self.broadcast, self.metrics = broadcast.Broadcast(), Metrics(options.applications)
        self.robots = StreamNames[trace.ControlTrace]()
        self.pools = {
            name: Pool(partial(discover, name), partial(self.metrics.record, name))
            for name in options.applications
        }
        self._routes = {
            path: Route(path, method.client_streaming, method.server_streaming, name, self.pools[name])
            for name, module in options.applications.items()
            for path, method in importlib.import_module(module).Service.methods().items()
        }
        limit = ("grpc.max_receive_message_length", options.limits.message_bytes)
        self._server = grpc.aio.server(interceptors=[self], options=(*hop.OPTIONS, limit))
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        services = [*self.readiness(), health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._server)

    async def start(self, address: str) -> str:
        """Returns a second address, on loopback and without TLS, for the gateway. It needs the same keys."""
        certificate, key = self._options.access.tls_certificate, self._options.access.tls_key
        try:
            if certificate is None or key is None:
                self.port = self._server.add_insecure_port(address)
            else:
                pair = Path(key).read_bytes(), Path(certificate).read_bytes()
                self.port = self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        except RuntimeError:
            raise UnavailableError(f"cannot listen on {address}: the port is in use") from None
        inner = self._server.add_insecure_port(join_address(LOOPBACK, 0))
        await self.publish_health()
        await self._server.start()
        self.tasks = [asyncio.create_task(pool.follow(self.publish_health)) for pool in self.pools.values()]
        return join_address(LOOPBACK, inner)

    async def stop(self, seconds: float) -> None:
        await self._server.stop(seconds)
        for task in self.tasks:
            task.cancel()

    def readiness(self) -> dict[str, bool]:
        """By service, whether a replica answers. Replicas answer only once they are warm."""
        return {path.split("/")[1]: bool(route.pool.ready()) for path, route in self._routes.items()}

    async def publish_health(self) -> None:
        services, applications = self.readiness(), {name: pool.ready() for name, pool in self.pools.items()}
        for name, ready in {**services, **applications, "": all(services.values()), "liveness": True}.items():
            status = health_pb2.HealthCheckResponse
            await self._health.set(name, status.SERVING if ready else status.NOT_SERVING)

    async def intercept_service(
        self, continuation: Any, handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        """Every call passes here. `continuation` leads to health and reflection."""
        path, headers = handler_call_details.method, hop.headers_of(handler_call_details)
        try:
            if not path.startswith(f"/{health.SERVICE_NAME}/"):
                access.check_key(self._digests, access.key_of(headers))
        except AuthenticationError as error:
            return grpc.stream_stream_rpc_method_handler(partial(_abort, Status.from_error(error), ()))
        if (route := self._routes.get(path)) is None:
            return await continuation(handler_call_details)
        serve: Any = partial(self._serve, route, headers)
        if route.streams_output:
            return grpc.stream_stream_rpc_method_handler(serve)
        return grpc.stream_unary_rpc_method_handler(serve)

    async def _serve(self, route: Route, headers: Mapping[str, str], requests: object, context: Any) -> Any:
        request_id = hop.request_id(headers.get(hop.ID_KEY))
        passed = {hop.ID_KEY: request_id, "authorization": access.key_of(headers) if self._digests else ""}
        status, began = Status(grpc.StatusCode.CANCELLED, ""), time.monotonic()
        try:
            async with self._taps(route, headers) as taps:
                relay = Relay(context, route, passed, self._options.limits.idle_seconds, taps)
                with self.metrics.streams.labels(route.application).track_inprogress():
                    status = await relay.run()
        except ForetellError as error:
            status = Status.from_error(error)
        except grpc.aio.InternalError:  # A write fails only when the client has gone.
            pass
        finally:
            self.metrics.calls.labels(route.application, status.code.name).inc()
            if self._options.log_calls or status.code not in (grpc.StatusCode.OK, grpc.StatusCode.CANCELLED):
                # Not the details, which may quote the request.
                outcome = status.code.name, time.monotonic() - began
                logger.info("Call %s to %s: %s after %.2f s", request_id, route.path, *outcome)
        if status.code is not grpc.StatusCode.OK:
            await _abort(status, ((hop.ID_KEY, request_id),), requests, context)
        return relay.reply

    @asynccontextmanager
    async def _taps(self, route: Route, headers: Mapping[str, str]) -> AsyncIterator[Taps]:
        """Hold a stream's name, if it has one, and show its messages to those who follow it."""
        if NAME_KEY not in headers or route.path not in (broadcast.METHOD, trace.METHOD):
            yield Taps()
            return
        check_stream_name(name := headers[NAME_KEY])
        tenant = access.tenant_of(self._digests, access.key_of(headers))
        stream_id = headers.get(STREAM_ID_KEY) or secrets.token_hex(16)
        if route.path == broadcast.METHOD:
            async with self.broadcast.publishing(tenant, name, stream_id) as (heard, publish):
                yield Taps(lambda _: heard(), publish)
            return
        async with self.robots.holding(tenant, name, stream_id, kept := trace.ControlTrace()) as heard:

            def add_request(request: bytes) -> None:
                heard()
                kept.add_request(request)

            yield Taps(add_request, kept.add_reply)


async def _abort(status: Status, trailers: Sequence[tuple[str, str]], _: object, context: Any) -> None:
    await context.abort(status.code, status.details, (*trailers, *status.trailers))
