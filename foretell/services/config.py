"""What to serve, where, and within which limits. `config_file.py` reads the same from a file."""

import ipaddress
import re
from dataclasses import dataclass, field

from foretell.api.errors import OptionError
from foretell.api.options import ModelOptions, check_range
from foretell.api.wire import MAX_MESSAGE_BYTES

LOOPBACK = "127.0.0.1"

APPLICATIONS = {
    "asr": "foretell.services.asr",
    "vlm": "foretell.services.vlm",
    "vla": "foretell.services.vla",
    "tts": "foretell.services.tts",
}
"""Each application's module by its name. The module has `ROUTES` and `build(Application)`."""

LOADED = ("model", "drafter", "head", "language_model")
"""The fields of `ModelOptions` that name something to load."""
ACCESS_FILES = ("api_keys_file", "tls_certificate", "tls_key")
"""The fields of `Access` that are paths."""


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """How many replicas an application has, and what each takes."""

    replicas: int = 1
    max_replicas: int | None = None
    """Above `replicas`, their number follows the load."""
    target_load: float = 0.7
    upscale_seconds: float = 10.0
    downscale_seconds: float = 120.0
    """How long the load must call for more replicas, or fewer."""
    cpus: float | None = None
    """Reserved for each, and its model's threads. None reserves 1, and shares out this machine's cores."""
    gpus: float = 0.0
    max_calls: int | None = None
    """For each replica. None is the application's own number."""
    max_streams: int | None = None
    """Of those calls, live speech streams. None is 3 a thread and at least 8, or all of them on CUDA."""

    def __post_init__(self) -> None:
        check_range("replicas", self.replicas, 1, 10_000)
        check_range("max_replicas", self.most, self.replicas, 10_000)
        check_range("target_load", self.target_load, 0.05, 1)
        check_range("upscale_seconds", self.upscale_seconds, 0, 86_400)
        check_range("downscale_seconds", self.downscale_seconds, 0, 86_400)
        check_range("gpus", self.gpus, 0, 1)
        for name, least in (("cpus", 0.01), ("max_calls", 1), ("max_streams", 1)):
            if (value := getattr(self, name)) is not None:
                check_range(name, value, least, 1024)

    @property
    def most(self) -> int:
        return self.replicas if self.max_replicas is None else self.max_replicas


@dataclass(frozen=True, kw_only=True)
class Limits:
    message_bytes: int = MAX_MESSAGE_BYTES
    """A gRPC or WebSocket message, or a JSON body."""
    upload_bytes: int = 1 << 30
    http_requests: int = 512
    """Requests and WebSockets that are open at once."""
    idle_seconds: float = 600.0
    """For which a client may neither send nor read."""
    lag_seconds: float = 30.0
    """By which a live stream's finals may fall behind its audio."""
    drain_seconds: float = 5.0
    """For which a replica that is stopping lets its streams go on."""
    stall_seconds: float = 300.0
    """For which one step of a model may run before its replica is replaced."""

    def __post_init__(self) -> None:
        check_range("message_bytes", self.message_bytes, 1 << 20, MAX_MESSAGE_BYTES)
        check_range("upload_bytes", self.upload_bytes, 1 << 10, 1 << 40)
        check_range("http_requests", self.http_requests, 1, 1_000_000)
        check_range("drain_seconds", self.drain_seconds, 0, 86_400)
        for name in ("idle_seconds", "lag_seconds", "stall_seconds"):
            check_range(name, getattr(self, name), 0.1, 86_400)


@dataclass(frozen=True, kw_only=True)
class Access:
    api_keys_file: str | None = None
    """One key a line. With it, every call needs one."""
    tls_certificate: str | None = None
    tls_key: str | None = None
    """PEM files. With them, both public ports speak only TLS."""
    origins: tuple[str, ...] = ()
    """Web pages, besides the server's own, that may use it."""
    allow_anonymous: bool = False
    """Needed to listen beyond loopback without keys."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "origins", tuple(self.origins))
        if (self.tls_certificate is None) != (self.tls_key is None):
            raise OptionError("tls_certificate and tls_key must be given together")
        for origin in self.origins:
            if not re.fullmatch(r"https?://[a-z0-9.:\[\]-]+", origin):
                raise OptionError(
                    f"origins are lower case with no path, as https://example.org, not {origin!r}"
                )


@dataclass(frozen=True)
class Application:
    """All that one application's replicas are told."""

    name: str
    model: ModelOptions
    scaling: Scaling
    limits: Limits
    key_digests: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    applications: dict[str, str] = field(default_factory=lambda: select_applications([]))
    """Names and modules, as in `APPLICATIONS`."""
    host: str = LOOPBACK
    """The address of both public ports. Every other port is on loopback."""
    grpc_port: int = 50051
    """0 picks a free port."""
    http_port: int = 8000
    """0 picks a free port."""
    model: dict[str, ModelOptions] | ModelOptions = field(default_factory=ModelOptions)
    """For every application, or for each by its name. One that is left out takes the defaults."""
    scaling: dict[str, Scaling] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    access: Access = field(default_factory=Access)
    front_doors: int = 1
    """Nodes that open the public ports. One is on the node that deploys them."""
    log_calls: bool = False
    """Log a line for every call, and not only for those that fail."""

    def __post_init__(self) -> None:
        for port in (self.grpc_port, self.http_port):
            if not 0 <= port <= 65535:
                raise OptionError(f"a port must be between 0 and 65535, not {port}")
        if self.grpc_port == self.http_port != 0:
            raise OptionError(f"gRPC and HTTP cannot share port {self.grpc_port}")
        check_range("front_doors", self.front_doors, 1, 10_000)
        if self.front_doors > 1 and self.host not in ("0.0.0.0", "::"):
            raise OptionError("several front_doors need the host 0.0.0.0, since each is on another node")
        named = {*self.scaling, *(self.model if isinstance(self.model, dict) else ())}
        if stray := named - self.applications.keys():
            raise OptionError(f"there are options for {min(stray)!r}, which is not being served")
        shared = not isinstance(self.model, dict) and len(self.applications) > 1
        if shared and any(getattr(self.model, name) for name in LOADED):
            raise OptionError("applications cannot share a model: give ModelOptions for each, by its name")

    def model_of(self, application: str) -> ModelOptions:
        return self.model.get(application, ModelOptions()) if isinstance(self.model, dict) else self.model

    def scaling_of(self, application: str) -> Scaling:
        return self.scaling.get(application, Scaling())


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """A Ray cluster of several machines."""

    head: str
    """The head node's `IP:PORT`."""
    token_file: str
    """The secret that its nodes share."""

    def __post_init__(self) -> None:
        ip, _, port = self.head.rpartition(":")
        if not (_is_ipv4(ip) and port.isdecimal() and 1024 <= int(port) <= 65535):
            raise OptionError(
                f"a head node is IP:PORT, with a port from 1024, as 10.0.0.1:6379, not {self.head!r}"
            )

    @property
    def head_ip(self) -> str:
        return self.head.rpartition(":")[0]

    @property
    def head_port(self) -> int:
        return int(self.head.rpartition(":")[2])


@dataclass(frozen=True, kw_only=True)
class Node:
    """One machine's part in a cluster."""

    worker_ip: str | None = None
    """This machine's address. None makes it the head."""
    cpus: int | None = None
    gpus: int | None = None
    """What it offers to replicas. None is all that it has."""
    dashboard_port: int | None = None
    """On the head's loopback, for `serve deploy`. None leaves the dashboard off."""

    def __post_init__(self) -> None:
        if self.worker_ip is not None and not _is_ipv4(self.worker_ip):
            raise OptionError(f"a worker's address must be one IPv4 address, not {self.worker_ip!r}")
        if self.worker_ip is not None and self.dashboard_port is not None:
            raise OptionError("only the head has a dashboard")
        for name in ("cpus", "gpus", "dashboard_port"):
            check_range(name, getattr(self, name) or 0, 0, 65535)


def select_applications(names: list[str]) -> dict[str, str]:
    """Look applications up by name. No names select `asr`."""
    for name in names:
        if name not in APPLICATIONS:
            raise OptionError(f"there is no application {name!r}; choose from {', '.join(APPLICATIONS)}")
    return {name: APPLICATIONS[name] for name in names or ["asr"]}


def join_address(ip: str, port: int) -> str:
    return f"[{ip}]:{port}" if ipaddress.ip_address(ip).version == 6 else f"{ip}:{port}"


def _is_ipv4(text: str) -> bool:
    try:
        return not ipaddress.IPv4Address(text).is_unspecified
    except ValueError:
        return False
