"""What the two clients share about the connection."""

import ipaddress
from collections.abc import Iterable
from typing import Any

import grpc

from foretell.api.errors import ForetellError, OptionError
from foretell.api.status import KIND_KEY, Status
from foretell.api.wire import MAX_MESSAGE_BYTES, OPEN_KEY

DEFAULT_ADDRESS = "127.0.0.1:50051"

Metadata = Iterable[Any] | None


def channel_options(address: str) -> list[tuple[str, int]]:
    """Check `address`, which is `host:port`, and return the options of a channel to it."""
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) <= 65535):
        raise OptionError(f"a server's address is HOST:PORT, such as {DEFAULT_ADDRESS}, not {address!r}")
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.enable_http_proxy", int(not _is_loopback(host))),
        ("grpc.enable_retries", 0),  # They would keep a copy of what has been sent.
        ("grpc.min_reconnect_backoff_ms", 5_000),  # Despite its name, the time allowed for connecting.
        # A server that comes back is found within a second, and by a new client at once.
        ("grpc.max_reconnect_backoff_ms", 1_000),
        ("grpc.use_local_subchannel_pool", 1),
        # Pings find a server that vanished without closing.
        ("grpc.keepalive_time_ms", 20_000),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def is_open(headers: Metadata) -> bool:
    return any(key == OPEN_KEY for key, _ in headers or ())


def to_error(code: grpc.StatusCode, details: str | None, trailers: Metadata, address: str) -> ForetellError:
    kind = next((value for key, value in trailers or () if key == KIND_KEY), "")
    return Status(code, details or "", kind).to_error(address)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
