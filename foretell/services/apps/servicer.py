"""A replica's gRPC server. It checks, admits and parses each call, and runs the method of its name."""

import contextlib
import hmac
import itertools
import json
import logging
import secrets
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar

import grpc
from google.protobuf.message_factory import GetMessageClass

from foretell.api.errors import AuthenticationError, ForetellError, UnavailableError
from foretell.api.modalities import MODALITIES, public_name
from foretell.api.status import Status
from foretell.api.wire import MAX_MESSAGE_BYTES
from foretell.services import access, hop
from foretell.services.apps.admission import Admission
from foretell.services.apps.call import Call, Pump
from foretell.services.apps.parsing import parse
from foretell.services.config import Application, join_address
from foretell.services.runtime.notices import describe

logger = logging.getLogger(__name__)

FINALS_SECONDS = 10.0
"""What a replica gets after its draining time, to send its last results."""
MAX_OPEN_CALLS = 2048
"""Idle ones included. Each has a few threads."""

_STOPPING = "this replica is stopping; try again, or resume from the last final"
_POLL_SECONDS = 0.05


class Servicer(grpc.GenericRpcHandler):
    """The base of each application. A method takes a request or an iterator of them, and the `Call`."""

    services: ClassVar[Iterable[Any]]
    """The protobuf descriptors of the services that it implements."""
    cameras: Sequence[str] = ()
    languages: Sequence[str] = ()
    voices: Sequence[str] = ()
    final_model = ""

    def __init__(self, application: Application, pipeline: Any) -> None:
        self.application, self.pipeline, self.gauge = application, pipeline, pipeline._engine.gauge
        self.summary = describe(pipeline.info)
        self.model, self.defaults = public_name(pipeline.info.model), application.defaults
        most = application.scaling.max_calls or MODALITIES[application.name].max_calls
        self.admissions = [Admission("calls", lambda: most)]
        self._methods, self._secret = self.methods(), secrets.token_hex(32)
        self._reports = deque[hop.Report](maxlen=4096)
        self._inputs: set[Pump[bytes]] = set()
        self._stopping = False

    @classmethod
    def methods(cls) -> dict[str, Any]:
        """Their descriptors, by path."""
        return {f"/{s.full_name}/{method.name}": method for s in cls.services for method in s.methods}

    def admission_for(self, first: Any) -> Admission:
        """The limit that a call with this first message counts against."""
        return self.admissions[0]

    def kv_rows(self) -> int:
        from foretell.models.cache import rows_in_use  # The front door imports this module, and not torch.

        return rows_in_use()

    def start(self, ip: str) -> tuple[str, str]:
        """Listen on a free port. Returns the address, and the secret that a caller needs."""
        self._server = grpc.server(
            ThreadPoolExecutor(MAX_OPEN_CALLS),
            handlers=[self],
            options=(*hop.OPTIONS, ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)),
            maximum_concurrent_rpcs=MAX_OPEN_CALLS,
        )
        if tls := hop.ray_tls():
            credentials = grpc.ssl_server_credentials([(tls[1], tls[2])], tls[0], require_client_auth=True)
            port = self._server.add_secure_port(join_address(ip, 0), credentials)
        else:
            port = self._server.add_insecure_port(join_address(ip, 0))
        self._server.start()
        return join_address(ip, port), self._secret

    def drain(self) -> None:
        """Refuse new calls, and let streams go on for a while. Each then gets its last results."""
        self._stopping, deadline = True, time.monotonic() + self.application.limits.drain_seconds
        while self._inputs and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        for pump in list(self._inputs):
            pump.events.finish(UnavailableError(_STOPPING))
        self._server.stop(max(deadline - time.monotonic(), 0) + FINALS_SECONDS).wait()

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        headers, method = hop.headers_of(handler_call_details), self._methods.get(handler_call_details.method)
        if not hmac.compare_digest(headers.get(hop.SECRET_KEY, "").encode(), self._secret.encode()):
            refusal = Status.from_error(AuthenticationError("only a front door may call a replica"))
            return grpc.stream_stream_rpc_method_handler(lambda _, context: _abort(context, refusal))
        if method is None:
            known = handler_call_details.method == hop.ABOUT_METHOD
            return grpc.unary_unary_rpc_method_handler(self._about) if known else None
        serve = partial(self._serve, method, headers)
        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(serve)
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(serve)
        return grpc.unary_unary_rpc_method_handler(lambda data, context: b"".join(serve(data, context)))

    def _serve(self, method: Any, headers: Mapping[str, str], data: Any, context: Any) -> Iterator[bytes]:
        """`data` is a request's bytes, or an iterator of them."""
        read, digests = partial(parse, GetMessageClass(method.input_type)), self.application.key_digests
        try:
            with contextlib.ExitStack() as stack:
                access.check_key(digests, key := access.key_of(headers))
                if method.client_streaming:
                    self._inputs.add(pump := Pump[bytes]())
                    stack.callback(self._inputs.discard, pump)
                if self._stopping:
                    raise UnavailableError(_STOPPING)
                request: Any = read(next(data, b"") if method.client_streaming else data)
                share = stack.enter_context(self.admission_for(request).admit())
                call = Call(context, share, access.tenant_of(digests, key), self._reports.append)
                if method.client_streaming:
                    stack.enter_context(call.closing(pump.events))
                    request = itertools.chain([request], call.receive(map(read, pump.read(data))))
                else:
                    share.take_input()
                replies = getattr(self, method.name)(request, call)
                if not method.server_streaming:
                    yield replies.SerializeToString()
                    return
                for reply in replies:
                    call.open()
                    yield reply.SerializeToString()
        except Exception as error:
            if not isinstance(error, ForetellError) and context.is_active():
                logger.exception("Call %s to %s failed", headers.get(hop.ID_KEY), method.full_name)
            _abort(context, Status.from_error(error))

    def _about(self, _: bytes, __: object) -> bytes:
        reports = [("queue", "", wait) for wait in self.gauge.take_waits()]
        with contextlib.suppress(IndexError):
            while True:
                reports.append(self._reports.popleft())
        room = min(admission.limit() - len(admission.held()) for admission in self.admissions)
        about = hop.About(
            application=self.application.name,
            model=self.model,
            cameras=self.cameras,
            kv_rows=self.kv_rows(),
            room=room,
            stopping=self._stopping,
            reports=reports,
            languages=self.languages,
            voices=self.voices,
            final_model=self.final_model,
        )
        return json.dumps(vars(about)).encode()


def _abort(context: Any, status: Status) -> Any:
    context.set_trailing_metadata(status.trailers)
    context.abort(status.code, status.details)
