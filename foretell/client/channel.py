"""What the two clients share about the connection."""

import ipaddress
import os
import random
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from grpc import StatusCode

from foretell.api.errors import ForetellError, OptionError
from foretell.api.options import check_range
from foretell.api.status import KIND_KEY, Status
from foretell.api.wire import MAX_MESSAGE_BYTES, OPEN_KEY

DEFAULT_ADDRESS = "127.0.0.1:50051"
RESUME_SECONDS = 60.0

_TLS = "grpcs://"
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 1.0
_MOST_BREAKS = 5  # with no progress between them: the stream itself may be what kills the replicas

Metadata = Iterable[Any] | None


@dataclass(frozen=True)
class Link:
    channel: Any
    address: str
    metadata: tuple[tuple[str, str], ...]
    resume_seconds: float

    @classmethod
    def open(
        cls,
        flavour: Any,
        address: str,
        api_key: str | None,
        ca_file: str | Path | None,
        resume_seconds: float,
    ) -> "Link":
        """`flavour` is `grpc` or `grpc.aio`."""
        check_range("resume_seconds", resume_seconds, 0, 86_400)
        target, key = address.removeprefix(_TLS), (api_key or os.environ.get("FORETELL_API_KEY", "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise OptionError("an API key must be printable ASCII")
        if target != address:
            credentials = grpc.ssl_channel_credentials(
                _authority(ca_file or os.environ.get("FORETELL_CA_FILE"))
            )
            channel = flavour.secure_channel(target, credentials, _channel_options(target))
        elif ca_file is not None:
            raise OptionError(f"ca_file needs an address that starts with {_TLS}")
        else:
            channel = flavour.insecure_channel(target, _channel_options(target))
        return cls(channel, address, (("authorization", f"Bearer {key}"),) if key else (), resume_seconds)


class Patience:
    """Whether, and when, a stream that broke is opened again."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._until, self._delay = seconds, 0.0, _FIRST_DELAY
        self._progress, self._breaks = 0, 0

    def allows(self, code: StatusCode) -> bool:
        return self._seconds > 0 and code in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)

    def broke(self, code: StatusCode, progress: int) -> bool:
        """An open call has ended. `progress` grows with what the server has acknowledged."""
        self._breaks, self._progress = 1 + self._breaks * (progress == self._progress), progress
        self._until, self._delay = time.monotonic() + self._seconds, _FIRST_DELAY
        return self.allows(code) and self._breaks <= _MOST_BREAKS

    def refused(self, code: StatusCode) -> bool:
        """An attempt has failed."""
        return (self.allows(code) or code is StatusCode.RESOURCE_EXHAUSTED) and time.monotonic() < self._until

    def delay(self) -> float:
        """With jitter, so that a replica's streams do not all come back at once."""
        delay, self._delay = self._delay, min(2 * self._delay, _LONGEST_DELAY)
        return delay * random.uniform(0.5, 1)


def _authority(path: str | Path | None) -> bytes | None:
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None


def _channel_options(address: str) -> list[tuple[str, int]]:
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
