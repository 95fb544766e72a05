"""What a front door and a replica share. The hop between them is plain gRPC, with the public methods."""

import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc

ID_KEY = "x-request-id"
SECRET_KEY = "foretell-secret"
"""The header that admits a front door. A replica gives its secret only through Ray, which needs the token."""
ABOUT_METHOD = "/foretell.internal.Replica/About"
"""The one method that is not public. Its reply is an `About`, as JSON."""

OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),  # gRPC's own retries would keep a copy of what has been sent.
    # Pings find a peer that vanished without closing, whose calls would stay open for ever.
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # A fixed window. gRPC would otherwise grow it, and buffer megabytes for each call that is held back.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
    ("grpc.http2.max_frame_size", 1 << 18),  # so that a robot's picture is one frame, and not ten
)
"""For the public port, and for both ends of the hop."""

Report = tuple[str, str, float]
"""A metric, its label or "", and a value."""


@dataclass(frozen=True)
class About:
    """What a replica says of itself."""

    application: str
    model: str
    cameras: Sequence[str] = ()
    kv_rows: int = 0
    room: float = 0
    """How many more calls it would admit."""
    stopping: bool = False
    reports: Sequence[Report] = ()
    """Those that no front door has been given yet."""
    languages: Sequence[str] = ()
    """Those that a recognizer can be told to use."""
    voices: Sequence[str] = ()
    """Those that a speaker has loaded. The first is its default."""
    final_model: str = ""
    """The model that writes a recognizer's finals, if that is a second one."""


def request_id(offered: str | None) -> str:
    """The client's own, if it is fit for a log."""
    return offered if offered and re.fullmatch(r"[A-Za-z0-9._-]{1,64}", offered) else secrets.token_hex(8)


def headers_of(details: grpc.HandlerCallDetails) -> dict[str, str]:
    return {name: value for name, value in details.invocation_metadata if isinstance(value, str)}


def ray_tls() -> list[bytes]:
    """The authority, key and certificate of a Ray that uses TLS, which the hop then uses too. Else empty."""
    names = ("CA_CERT", "SERVER_KEY", "SERVER_CERT")
    used = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
    return [Path(os.environ[f"RAY_TLS_{name}"]).read_bytes() for name in names if used]
