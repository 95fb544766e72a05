"""The one public gRPC port: checks keys, routes by service name, and adds health checks and reflection."""

import importlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from foretell.api.errors import AuthenticationError, UnavailableError
from foretell.api.status import KIND_KEY, Status
from foretell.api.wire import NAME_KEY
from foretell.client.runtime import keep_status
from foretell.services import access, tunnel
from foretell.services.config import LOOPBACK, ServerOptions, join_address
from foretell.services.edge import broadcast, health
from foretell.services.edge.metrics import Metrics
from foretell.services.edge.refusals import Refusals
from foretell.services.edge.relay import Context, Relay, Upstream
from foretell.services.tunnel import ID_KEY, Route

logger = logging.getLogger(__name__)

_MAX_METHOD = 100  # characters
_ATTEMPTS = 3  # Serve picks the less busy of two random replicas, and knows nothing of their limits.

_SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    # Pings find clients that vanished without closing, which would hold their slots for ever.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # A fixed window. gRPC would otherwise grow it, and buffer megabytes for each call that is held back.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", tunnel.WINDOW_BYTES),
)
_PROXY_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", tunnel.MAX_BATCH_BYTES + tunnel.WINDOW_BYTES),
    ("grpc.max_reconnect_backoff_ms", 1_000),
)


class FrontDoor(grpc.GenericRpcHandler):
    def __init__(self, options: ServerOptions, key_digests: Sequence[str], proxy_address: str) -> None:
        """`proxy_address` is that of Serve's gRPC proxy."""
        self._options, self._digests = options, key_digests
        self._routes: dict[str, tuple[str, Route]] = {
            route.service: (name, route)
            for name, path in options.applications.items()
            for route in importlib.import_module(path).ROUTES
        }
        self._refusals = {name: Refusals() for name in options.applications}
        self.broadcast, self.metrics = broadcast.Broadcast(), Metrics(options.applications)
        self.health = health.Health(
            {service: name for service, (name, _) in self._routes.items()}, self._dial
        )
        self._channel = grpc.aio.insecure_channel(proxy_address, _PROXY_OPTIONS)
        self._carry: grpc.aio.StreamStreamMultiCallable[bytes, bytes]
        self._carry = self._channel.stream_stream(tunnel.METHOD)
        self._server = grpc.aio.server(
            handlers=[self],
            interceptors=[_Keys(key_digests)],
            options=(*_SERVER_OPTIONS, ("grpc.max_receive_message_length", options.limits.message_bytes)),
        )
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self._server)
        for _, route in self._routes.values():
            importlib.import_module(route.stubs)  # puts its descriptors where reflection looks
        reflection.enable_server_reflection(
            [*self._routes, health.SERVICE, reflection.SERVICE_NAME], self._server
        )

    async def start(self, address: str) -> str:
        """Returns a second address, on loopback and without TLS, for the gateway. It needs the same keys."""
        certificate, key = self._options.access.tls_certificate, self._options.access.tls_key
        try:
            if certificate is None or key is None:
                self._server.add_insecure_port(address)
            else:
                pair = Path(key).read_bytes(), Path(certificate).read_bytes()
                self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        except RuntimeError:
            raise UnavailableError(f"cannot listen on {address}: the port is in use") from None
        inner = self._server.add_insecure_port(join_address(LOOPBACK, 0))
        await self._server.start()
        return join_address(LOOPBACK, inner)

    async def stop(self, seconds: float) -> None:
        await self._server.stop(seconds)

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        """On the wire every shape of call is a stream of messages each way, so one handler fits all."""
        path, headers = handler_call_details.method, _headers(handler_call_details)
        service, _, method = path.removeprefix("/").partition("/")
        if service not in self._routes or not (method.isascii() and method.isidentifier()):
            return None

        async def serve(_: object, context: Context) -> None:
            await self._serve(context, service, method[:_MAX_METHOD], headers)

        return grpc.stream_stream_rpc_method_handler(serve)

    async def _serve(self, context: Context, service: str, method: str, headers: Mapping[str, str]) -> None:
        application, request_id = self._routes[service][0], tunnel.request_id(headers.get(ID_KEY))
        status, began = Status(grpc.StatusCode.CANCELLED, ""), time.monotonic()
        try:
            with self.metrics.streams.labels(application).track_inprogress():
                status = await self._relay(context, service, method, headers, request_id)
        finally:
            self.metrics.calls.labels(application, status.code.name).inc()
            if self._options.log_calls or status.code not in (grpc.StatusCode.OK, grpc.StatusCode.CANCELLED):
                # Not the details, which may quote the request.
                outcome = status.code.name, time.monotonic() - began
                logger.info("Call %s to /%s/%s: %s after %.2f s", request_id, service, method, *outcome)
        if status.code is not grpc.StatusCode.OK:
            await _abort(context, status, (ID_KEY, request_id))

    async def _relay(
        self, context: Context, service: str, method: str, headers: Mapping[str, str], request_id: str
    ) -> Status:
        (application, route), path = self._routes[service], f"/{service}/{method}"
        refusals, name, admitted = self._refusals[application], headers.get(NAME_KEY), False
        if (status := refusals.standing(path)) is not None:
            return status
        tenant = access.tenant_of(self._digests, _key(headers))

        def tap(replies: tunnel.Replies) -> None:
            nonlocal admitted
            if not admitted and (replies.opened or replies.messages):
                admitted = True
                refusals.clear()
            self.metrics.record(application, replies.reports)
            for message in replies.messages if name and path == broadcast.METHOD else ():
                self.broadcast.publish(tenant, str(name), message)

        relay = Relay(
            context,
            lambda: self._dial(application, path, (ID_KEY, request_id), (tunnel.KEY_KEY, _key(headers))),
            attempts=_ATTEMPTS if self._options.scaling_of(application).most > 1 else 1,
            patient_field=route.patient.get(method),
            idle_seconds=self._options.limits.idle_seconds,
            request_id=request_id,
            tap=tap,
        )
        try:
            status = await relay.run()
        finally:
            if admitted:
                refusals.clear()
        if status.code is grpc.StatusCode.RESOURCE_EXHAUSTED and not admitted:
            refusals.add(path, status)
        return status

    def _dial(
        self, application: str, method: str, *headers: tuple[str, str], timeout: float | None = None
    ) -> Upstream:
        metadata = (("application", application), (tunnel.METHOD_KEY, method), *headers)
        return keep_status(self._carry(metadata=metadata, timeout=timeout))


class _Keys(grpc.aio.ServerInterceptor):
    """Only health checks need no key."""

    def __init__(self, digests: Sequence[str]) -> None:
        self._digests = digests

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        try:
            if not handler_call_details.method.startswith(f"/{health.SERVICE}/"):
                access.check_key(self._digests, _key(_headers(handler_call_details)))
        except AuthenticationError as error:
            status = Status.from_error(error)

            async def refuse(_: object, context: Context) -> None:
                await _abort(context, status)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)


def _headers(details: grpc.HandlerCallDetails) -> dict[str, str]:
    return {name: value for name, value in details.invocation_metadata if isinstance(value, str)}


def _key(headers: Mapping[str, str]) -> str:
    return access.key_of(headers.get("authorization", ""))


async def _abort(context: Context, status: Status, *trailers: tuple[str, str]) -> None:
    await context.abort(status.code, status.details, (*trailers, (KIND_KEY, status.kind)))
