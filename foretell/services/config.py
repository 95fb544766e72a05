"""What to serve, and where."""

import ipaddress
from dataclasses import dataclass, field

from foretell.api.errors import OptionError
from foretell.api.options import ModelOptions

LOOPBACK = "127.0.0.1"

APPLICATIONS = {
    "asr": "foretell.services.asr",
    "vlm": "foretell.services.vlm",
    "vla": "foretell.services.vla",
    "tts": "foretell.services.tts",
}
"""Each application's module by its name. The module has `ROUTES` and `build(ModelOptions)`."""

LOADED = ("model", "drafter", "head", "language_model")
"""The fields of `ModelOptions` that name something to load."""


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
    model: ModelOptions | dict[str, ModelOptions] = field(default_factory=ModelOptions)
    """For every application, or for each by its name. One that is left out takes the defaults."""

    def __post_init__(self) -> None:
        for port in (self.grpc_port, self.http_port):
            if not 0 <= port <= 65535:
                raise OptionError(f"a port must be between 0 and 65535, not {port}")
        if self.grpc_port == self.http_port != 0:
            raise OptionError(f"gRPC and HTTP cannot share port {self.grpc_port}")
        if isinstance(self.model, dict):
            if stray := self.model.keys() - self.applications.keys():
                raise OptionError(f"there are model options for {min(stray)!r}, which is not being served")
        elif len(self.applications) > 1 and any(getattr(self.model, name) for name in LOADED):
            raise OptionError("applications cannot share a model: give ModelOptions for each, by its name")

    def model_of(self, application: str) -> ModelOptions:
        return self.model.get(application, ModelOptions()) if isinstance(self.model, dict) else self.model


def select_applications(names: list[str]) -> dict[str, str]:
    """Look applications up by name. No names select `asr`."""
    for name in names:
        if name not in APPLICATIONS:
            raise OptionError(f"there is no application {name!r}; choose from {', '.join(APPLICATIONS)}")
    return {name: APPLICATIONS[name] for name in names or ["asr"]}


def join_address(ip: str, port: int) -> str:
    return f"[{ip}]:{port}" if ipaddress.ip_address(ip).version == 6 else f"{ip}:{port}"
