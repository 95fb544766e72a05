"""The private protocol between the front door and a replica.

Every public call, of any service and shape, crosses Serve's gRPC proxy as one bidirectional stream of
batches of its raw messages. The proxy charges milliseconds for each message, and one batch pays once
for many. The end of the input and the final status also travel inside batches: the proxy makes a
cancelled input look like a finished one, drops trailers, and puts tracebacks in its own statuses.

The proxy queues replies without limit, so each side sends only a window more than the other has taken.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc
import msgpack

from foretell.api.status import Status
from foretell.api.wire import MAX_MESSAGE_BYTES
from foretell.services.apps.reports import Report

METHOD = "/foretell.internal.Tunnel/Carry"
METHOD_KEY = "foretell-method"
"""The header that holds the path of the public method."""
KEY_KEY = "foretell-key"
ID_KEY = "x-request-id"
PROBE = "probe"
"""In place of a method: reply with the replica's `About`."""

BATCH_BYTES = 512 << 10
"""A batch is closed once it holds this much."""
MAX_BATCH_BYTES = MAX_MESSAGE_BYTES + 2 * BATCH_BYTES
WINDOW_BYTES = 1 << 20
"""Credit is given back once half of it is used, so a light stream never pays for a message of credit."""


def weight(message: bytes) -> int:
    """What it counts for, so that a flood of empty messages also fills a batch and a window."""
    return len(message) + 64


def request_id(offered: str | None) -> str:
    """The client's own, if it is fit for a log."""
    return offered if offered and re.fullmatch(r"[A-Za-z0-9._-]{1,64}", offered) else secrets.token_hex(8)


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
    """What a replica says of itself."""

    application: str
    model: str
    cameras: Sequence[str] = ()
    kv_rows: int = 0
    """In use when it was asked."""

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
    delivered: int = 0
    """Credit: the weight of the replies that the client has taken."""

    def pack(self) -> bytes:
        return bytes(msgpack.packb((self.messages, self.last, self.delivered)))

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
    consumed: int = 0
    """Credit: the weight of the requests that the handler has taken."""
    reports: list[Report] = field(default_factory=list)

    def SerializeToString(self) -> bytes:
        """Serve takes any reply for a protobuf message and calls this."""
        status = self.status and (self.status.code.name, self.status.details, self.status.kind)
        return bytes(msgpack.packb((self.messages, self.opened, status, self.consumed, self.reports)))

    @classmethod
    def unpack(cls, data: bytes) -> "Replies":
        messages, opened, status, *rest = msgpack.unpackb(data)
        return cls(messages, opened, status and Status(grpc.StatusCode[status[0]], *status[1:]), *rest)


def add_to_server(servicer: Any, server: grpc.Server) -> None:
    """Serve's only entry in `grpc_servicer_functions`, whichever applications run."""
    _, service, method = METHOD.split("/")
    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]]
    handlers = {method: grpc.stream_stream_rpc_method_handler(servicer.Carry)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
