"""What to serve, where, and within which limits. `config_file.py` reads the same from a file."""

import ipaddress
from dataclasses import dataclass, field

from foretell.api.defaults import RequestDefaults
from foretell.api.errors import OptionError
from foretell.api.modalities import ASR, MODALITIES
from foretell.api.options import MAX_PROMPT_CHARACTERS, ModelOptions, check_range
from foretell.api.schema import REQUIRED, Options, option
from foretell.api.wire import MAX_MESSAGE_BYTES

LOOPBACK = "127.0.0.1"

APPLICATIONS = {name: modality.application for name, modality in MODALITIES.items()}
"""The module of each modality's Serve application."""

_DAY, _MAX_REPLICAS, _MAX_PORT = 86_400, 10_000, 65535


@dataclass(frozen=True, kw_only=True)
class Scaling(Options):
    """How many replicas an application has, and what each reserves."""

    replicas: int = option(1, "Copies of the model.", ge=1, le=_MAX_REPLICAS)
    max_replicas: int | None = option(
        None, "Above `replicas`, their number follows the load.", unset="replicas"
    )
    target_load: float = option(0.7, "The share of its time that a replica should be busy.", ge=0.05, le=1)
    upscale_seconds: float = option(10.0, "How long the load must call for more replicas.", ge=0, le=_DAY)
    downscale_seconds: float = option(120.0, "How long it must call for fewer.", ge=0, le=_DAY)
    cpus: float | None = option(
        None,
        "What each replica reserves, and its threads. Set it on a cluster.",
        unset="reserve 1, and share the machine's cores among max_replicas",
        ge=0.01,
        le=1024,
    )
    gpus: float = option(
        0.0, "What each replica reserves on a cluster, where Ray picks its card.", ge=0, le=1
    )
    max_calls: int | None = option(
        None,
        "Busy calls on each replica, apart from live speech.",
        unset="32 for asr, else 16",
        ge=1,
        le=1024,
    )
    max_streams: int | None = option(
        None,
        "A cap on the live streams that are speaking, for each replica.",
        unset="max_calls if that is set, or else none",
        ge=1,
        le=1024,
        modalities=("asr",),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("max_replicas", self.most, self.replicas, _MAX_REPLICAS)

    @property
    def most(self) -> int:
        """The most replicas that there can be."""
        return self.replicas if self.max_replicas is None else self.max_replicas


@dataclass(frozen=True, kw_only=True)
class Limits(Options):
    """The largest inputs and the longest waits that a server allows."""

    message_bytes: int = option(
        MAX_MESSAGE_BYTES,
        "A gRPC or WebSocket message, or a JSON body.",
        unset='"32 MiB"',
        ge=1 << 20,
        le=MAX_MESSAGE_BYTES,
    )
    upload_bytes: int = option(
        1 << 30, "A file to transcribe over HTTP.", unset='"1 GiB"', ge=1 << 10, le=1 << 40
    )
    http_requests: int = option(512, "Requests and WebSockets that are open at once.", ge=1, le=1_000_000)
    idle_seconds: float = option(600.0, "How long a client may neither send nor read.", ge=0.1, le=_DAY)
    delay_seconds: float = option(
        1.5, "Live streams are admitted while finals should come this soon after speech.", ge=1, le=_DAY
    )
    lag_seconds: float = option(30.0, "How far a live stream's finals may lag its audio.", ge=0.1, le=_DAY)
    drain_seconds: float = option(5.0, "How long a stopping replica lets its streams go on.", ge=0, le=_DAY)
    stall_seconds: float = option(300.0, "A model step this long gets its replica replaced.", ge=0.1, le=_DAY)


@dataclass(frozen=True, kw_only=True)
class Access(Options):
    """Who may use a server, and whether it speaks TLS."""

    api_keys_file: str | None = option(None, "One key a line. With it, every call needs one.", is_path=True)
    tls_certificate: str | None = option(
        None, "A PEM file. With it, both ports speak only TLS.", is_path=True
    )
    tls_key: str | None = option(None, "The certificate's key, as a PEM file.", is_path=True)
    origins: tuple[str, ...] = option(
        (),
        'Other web pages that may call the server, as `["https://example.org"]`.',
        pattern=(r"https?://[a-z0-9.:\[\]-]+", "in lower case with no path, as https://example.org"),
        flag=None,
    )
    allow_anonymous: bool = option(False, "Listen beyond loopback without keys.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.tls_certificate is None) != (self.tls_key is None):
            raise OptionError("tls_certificate and tls_key must be given together")


@dataclass(frozen=True, kw_only=True)
class ObservationKeys(Options):
    """Where the messages of openpi's and OpenVLA's clients keep each part of an observation."""

    cameras: dict[str, str] = field(default_factory=dict)
    """The key of each of the policy's cameras."""
    state: tuple[str, ...] = option(
        (),
        "The keys whose values are joined into the state.",
        unset="the key that ends in `state`",
        flag=None,
    )
    prompt: str | None = option(
        None, "The instruction's key.", unset="the key that ends in `prompt` or `instruction`", flag=None
    )
    default_instruction: str | None = option(
        None, "For a message that has no instruction.", max_length=MAX_PROMPT_CHARACTERS, flag=None
    )

    def __post_init__(self) -> None:
        if isinstance(self.state, str):
            object.__setattr__(self, "state", (self.state,))
        super().__post_init__()
        if not (isinstance(self.cameras, dict) and all(isinstance(k, str) for k in self.cameras.values())):
            raise OptionError('cameras must give a key for each camera, as in { front = "images/cam_high" }')


@dataclass(frozen=True)
class Application:
    """The settings that one application's replicas are given."""

    name: str
    model: ModelOptions
    scaling: Scaling
    limits: Limits
    key_digests: tuple[str, ...]
    defaults: RequestDefaults = field(default_factory=RequestDefaults)
    served: tuple[str, ...] = ()
    """All of the server's applications, with which it may share a machine."""
    observation: ObservationKeys = field(default_factory=ObservationKeys)


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    """A server's settings, as in the configuration file."""

    host: str = option(
        LOOPBACK, "The address of both public ports. Every other port is on loopback.", metavar="ADDRESS"
    )
    grpc_port: int = option(50051, "0 picks a free port.", ge=0, le=_MAX_PORT)
    http_port: int = option(8000, "0 picks a free port.", ge=0, le=_MAX_PORT)
    front_doors: int = option(
        1,
        "Nodes that open the public ports. More than one needs the host `0.0.0.0`.",
        ge=1,
        le=10_000,
        flag=None,
    )
    log_calls: bool = option(False, "Log every call, and not only those that fail.", flag=None)
    applications: dict[str, str] = field(default_factory=lambda: select_applications([]))
    """Names and modules, as in `APPLICATIONS`."""
    model: dict[str, ModelOptions] | ModelOptions = field(default_factory=ModelOptions)
    """For every application, or for each by its name. One that is left out takes the defaults."""
    scaling: dict[str, Scaling] = field(default_factory=dict)
    defaults: dict[str, RequestDefaults] = field(default_factory=dict)
    observation: ObservationKeys = field(default_factory=ObservationKeys)
    limits: Limits = field(default_factory=Limits)
    access: Access = field(default_factory=Access)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.grpc_port == self.http_port != 0:
            raise OptionError(f"gRPC and HTTP cannot share port {self.grpc_port}")
        if self.front_doors > 1 and self.host not in ("0.0.0.0", "::"):
            raise OptionError("several front_doors need the host 0.0.0.0, since each is on another node")
        named = {*self.scaling, *self.defaults, *(self.model if isinstance(self.model, dict) else ())}
        if stray := named - self.applications.keys():
            raise OptionError(f"there are options for {min(stray)!r}, which is not being served")
        if isinstance(self.model, ModelOptions) and self.model.paths() and len(self.applications) > 1:
            raise OptionError("applications cannot share a model: give ModelOptions for each, by its name")

    def model_of(self, application: str) -> ModelOptions:
        return self.model.get(application, ModelOptions()) if isinstance(self.model, dict) else self.model

    def scaling_of(self, application: str) -> Scaling:
        return self.scaling.get(application, Scaling())

    def defaults_of(self, application: str) -> RequestDefaults:
        return self.defaults.get(application, RequestDefaults())


@dataclass(frozen=True, kw_only=True)
class Cluster(Options):
    """A Ray cluster of several machines."""

    head: str = option(REQUIRED, "The head node's address.", flag="IP:PORT")
    token_file: str = option(REQUIRED, "The secret that the nodes share.", is_path=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        ip, _, port = self.head.rpartition(":")
        if not (_is_ipv4(ip) and port.isdecimal() and 1024 <= int(port) <= _MAX_PORT):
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
class Node(Options):
    """One machine's part in a cluster."""

    worker_ip: str | None = option(
        None, "Join as a worker with this address.", unset="be the head", flag="--worker", metavar="IP"
    )
    cpus: int | None = option(None, "The CPUs that it offers to replicas.", unset="all", ge=0, le=65535)
    gpus: int | None = option(None, "The GPUs that it offers to replicas.", unset="all", ge=0, le=65535)
    dashboard_port: int | None = option(
        None, "Open Ray's dashboard on the head's loopback, for `serve deploy`.", ge=0, le=_MAX_PORT
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.worker_ip is not None and not _is_ipv4(self.worker_ip):
            raise OptionError(f"a worker's address must be one IPv4 address, not {self.worker_ip!r}")
        if self.worker_ip is not None and self.dashboard_port is not None:
            raise OptionError("only the head has a dashboard")


def select_applications(names: list[str]) -> dict[str, str]:
    """Look applications up by name. No names select `asr`."""
    for name in names:
        if name not in APPLICATIONS:
            raise OptionError(f"there is no application {name!r}; choose from {', '.join(APPLICATIONS)}")
    return {name: APPLICATIONS[name] for name in names or [ASR.name]}


def join_address(ip: str, port: int) -> str:
    return f"[{ip}]:{port}" if ipaddress.ip_address(ip).version == 6 else f"{ip}:{port}"


def _is_ipv4(text: str) -> bool:
    try:
        return not ipaddress.IPv4Address(text).is_unspecified
    except ValueError:
        return False
