"""The private protocol between the front door and a replica.

Every public call, of any service and shape, crosses Serve's gRPC proxy as one bidirectional stream of
batches of its raw messages. The proxy charges milliseconds for each message, and one batch pays once
for many. The end of the input and the final status also travel inside batches: the proxy makes a
cancelled input look like a finished one, drops trailers, and puts tracebacks in its own statuses.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc
import msgpack

from foretell.api.status import Status
from foretell.api.wire import MAX_MESSAGE_BYTES

METHOD = "/foretell.internal.Tunnel/Carry"
METHOD_KEY = "foretell-method"
"""The header that holds the path of the public method."""
PROBE = "probe"
"""In place of a method: reply with the replica's `About`."""

BATCH_BYTES = 512 << 10
"""A batch is closed once it holds this much."""
MAX_BATCH_BYTES = MAX_MESSAGE_BYTES + 2 * BATCH_BYTES


@dataclass(frozen=True, kw_only=True)
class Route:
    """A public gRPC service that an application implements."""

    service: str
    """Its full name."""
    stubs: str
    """The generated module that describes it, for reflection."""
    patient: Mapping[str, int] = field(default_factory=dict)
    """For a method, the request field (audio, say) whose messages may wait a moment to be batched."""


@dataclass(frozen=True)
class About:
    """What the gateway's clients are told of an application's model."""

    application: str
    model: str
    cameras: Sequence[str] = ()

    def pack(self) -> bytes:
        return bytes(msgpack.packb(vars(self)))

    @classmethod
    def unpack(cls, data: bytes) -> "About":
        return cls(**msgpack.unpackb(data))


@dataclass(frozen=True)
class Requests:
    """A batch on its way in."""

    messages: list[bytes]
    last: bool = False
    """The client has half-closed. An input that stops without this was cancelled."""

    def pack(self) -> bytes:
        return bytes(msgpack.packb((self.messages, self.last)))

    @classmethod
    def unpack(cls, data: bytes) -> "Requests":
        return cls(*msgpack.unpackb(data))


@dataclass
class Replies:
    """A batch on its way out. The first one says that a replica has taken the call."""

    messages: list[bytes] = field(default_factory=list)
    opened: bool = False
    """The handler has checked the request: the response headers may go."""
    status: Status | None = None
    """Set in the last batch, and only there."""

    def SerializeToString(self) -> bytes:
        """Serve takes any reply for a protobuf message and calls this."""
        status = self.status and (self.status.code.name, self.status.details, self.status.kind)
        return bytes(msgpack.packb((self.messages, self.opened, status)))

    @classmethod
    def unpack(cls, data: bytes) -> "Replies":
        messages, opened, status = msgpack.unpackb(data)
        return cls(messages, opened, status and Status(grpc.StatusCode[status[0]], *status[1:]))


def add_to_server(servicer: Any, server: grpc.Server) -> None:
    """Serve's only entry in `grpc_servicer_functions`, whichever applications run."""
    _, service, method = METHOD.split("/")
    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]]
    handlers = {method: grpc.stream_stream_rpc_method_handler(servicer.Carry)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
