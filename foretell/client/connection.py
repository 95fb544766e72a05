"""The gRPC channel to a server, and the policy for reopening a stream that broke."""

import ipaddress
import os
import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from grpc import StatusCode

from foretell.api.errors import OptionError
from foretell.api.options import check_range
from foretell.api.wire import MAX_MESSAGE_BYTES

DEFAULT_ADDRESS = "127.0.0.1:50051"
RESUME_SECONDS = 60.0

_TLS_SCHEME = "grpcs://"
_INITIAL_BACKOFF, _MAX_BACKOFF = 0.1, 1.0
_MAX_DISCONNECTS = 5  # with no progress between them: the stream itself may be what kills the replicas


@dataclass(frozen=True)
class Connection:
    channel: Any
    """A `grpc.Channel` or a `grpc.aio.Channel`."""
    address: str
    metadata: tuple[tuple[str, str], ...]
    """Sent with every call."""
    resume_seconds: float


def connect(
    grpc_api: Any, address: str, api_key: str | None, ca_file: str | Path | None, resume_seconds: float
) -> Connection:
    """Check a client's arguments and make its channel. `grpc_api` is the module `grpc` or `grpc.aio`."""
    check_range("resume_seconds", resume_seconds, 0, 86_400)
    target = address.removeprefix(_TLS_SCHEME)
    key = (api_key or os.environ.get("FORETELL_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise OptionError("an API key must be printable ASCII")
    if address.startswith(_TLS_SCHEME):
        roots = _read_root_certificates(ca_file or os.environ.get("FORETELL_CA_FILE"))
        channel = grpc_api.secure_channel(target, grpc.ssl_channel_credentials(roots), _options(target))
    elif ca_file is not None:
        raise OptionError(f"ca_file needs an address that starts with {_TLS_SCHEME}")
    else:
        channel = grpc_api.insecure_channel(target, _options(target))
    return Connection(channel, address, (("authorization", f"Bearer {key}"),) if key else (), resume_seconds)


class RetryPolicy:
    """Whether, and when, a stream that broke is opened again. It tries for `seconds` after each break."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._deadline, self._backoff = seconds, 0.0, _INITIAL_BACKOFF
        self._progress = self._disconnects = 0

    def after_disconnect(self, code: StatusCode, progress: int) -> bool:
        """Whether to retry an admitted call that ended. `progress` grows as the server acknowledges input."""
        self._disconnects = self._disconnects + 1 if progress == self._progress else 1
        self._progress = progress
        self._deadline, self._backoff = time.monotonic() + self._seconds, _INITIAL_BACKOFF
        retryable = code in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)
        return retryable and self._seconds > 0 and self._disconnects <= _MAX_DISCONNECTS

    def after_refusal(self, code: StatusCode) -> bool:
        """Whether to retry once more when a retry was not admitted."""
        retryable = code in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.RESOURCE_EXHAUSTED)
        return retryable and time.monotonic() < self._deadline

    def next_backoff(self) -> float:
        """Exponential, with jitter so that a replica's streams do not all come back at once."""
        backoff, self._backoff = self._backoff, min(2 * self._backoff, _MAX_BACKOFF)
        return backoff * random.uniform(0.5, 1)


def _read_root_certificates(path: str | Path | None) -> bytes | None:
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None


def _options(address: str) -> list[tuple[str, int]]:
    """Check `address`, which is `host:port`, and return the options of a channel to it."""
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) <= 65535):
        raise OptionError(f"a server's address is HOST:PORT, such as {DEFAULT_ADDRESS}, not {address!r}")
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.enable_http_proxy", int(not _is_loopback(host))),
        ("grpc.enable_retries", 0),  # gRPC's own retries would keep a copy of what has been sent.
        ("grpc.min_reconnect_backoff_ms", 5_000),  # Despite its name, the time allowed for connecting.
        # A server that comes back is found within a second, and by a new client at once.
        ("grpc.max_reconnect_backoff_ms", 1_000),
        ("grpc.use_local_subchannel_pool", 1),
        # Pings find a server that vanished without closing.
        ("grpc.keepalive_time_ms", 20_000),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
