"""`foretell serve`."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from foretell.api import interrupt
from foretell.api.errors import OptionError
from foretell.api.extras import require_server_extra
from foretell.api.modalities import MODALITIES
from foretell.api.options import ModelOptions
from foretell.api.schema import Option, option
from foretell.cli import terminal
from foretell.cli.command import Command, check_drafter, flag_name, flags_of
from foretell.services import access
from foretell.services.config import Access, Cluster, ServerOptions, select_applications
from foretell.services.config_file import read_config

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@dataclass(frozen=True, kw_only=True)
class ServeCommand(Command):
    names: tuple[str, ...] = option((), f"Any of {', '.join(MODALITIES)}.", unset="asr", flag="NAME")
    config: Path | None = option(None, "Settings in TOML. Flags override it.")
    check: bool = option(False, "Check the settings and the files that they name, and start nothing.")
    cluster: str | None = option(
        None, "Deploy on the Ray cluster whose head this machine is.", metavar="IP:PORT"
    )
    token_file: str | None = option(None, "That cluster's secret.", is_path=True)
    models: tuple[str, ...] = option(
        (),
        "A hub name, a folder or a file. With several applications, as in `vlm=MODEL`.",
        flag="--model",
        metavar="[NAME=]MODEL",
        is_path=True,
    )
    drafters: tuple[str, ...] = option(
        (),
        "A file from `foretell train`, or a smaller Whisper. It names its application as `--model` does.",
        flag="--draft",
        metavar="[NAME=]FILE",
        is_path=True,
    )

    @classmethod
    def flags(cls) -> dict[str, Option]:
        flags = flags_of(cls, ServerOptions, Access, ModelOptions)
        return {name: flag for name, flag in flags.items() if name not in ("model", "drafter")}

    def run(self) -> int:
        require_server_extra("`foretell serve`", "ray")
        options, cluster = self.server_options(), None
        if self.cluster is not None and self.token_file is not None:
            cluster = Cluster(head=self.cluster, token_file=self.token_file)
        elif self.cluster is not None or self.token_file is not None:
            raise OptionError("--cluster and --token-file must be given together")
        if self.check:
            _check(options, cluster)
            return 0
        from foretell.services.launcher import launch

        with stop_signals() as (stop, force), launch(options, stop, cluster) as server:
            grpc, http = (
                ("", "http://") if options.access.tls_certificate is None else ("grpcs://", "https://")
            )
            terminal.say(f"Ready: gRPC on {grpc}{server.grpc_address}, HTTP on {http}{server.http_address}")
            server.wait(stop)
            if cluster is not None:  # Nothing else would take the applications off it.
                server.drain()
            elif not force.is_set():
                server.drain(force)
        return 0

    def server_options(self) -> ServerOptions:
        """The configuration file's settings, overridden by the flags."""
        base = ServerOptions() if self.config is None else read_config(self.config)
        served = select_applications([*(self.names or base.applications)])
        overrides: dict[str, dict[str, Any]] = {name: {} for name in served}
        for name, model in _by_application("--model", self.models, served).items():
            overrides[name]["model"] = model
        for name, drafter in _by_application("--draft", self.drafters, served).items():
            if drafter in MODALITIES[name].drafts:
                raise OptionError(f"--draft {drafter} is for each request to choose, and not for the server")
            check_drafter(MODALITIES[name], drafter)
            overrides[name]["drafter"] = drafter
        for key, value in ModelOptions.pick(self.given).items():
            flag = ModelOptions.declared()[key]
            if not (names := [name for name in served if flag.applies_to(name)]):
                owners = ", ".join(flag.modalities)
                raise OptionError(f"{flag_name(flag)} applies only to {owners}, which is not being served")
            for name in names:
                overrides[name][key] = value
        return replace(
            base,
            applications=served,
            model={name: replace(base.model_of(name), **overrides[name]) for name in served},
            scaling={name: scaling for name, scaling in base.scaling.items() if name in served},
            defaults={name: defaults for name, defaults in base.defaults.items() if name in served},
            access=replace(base.access, **Access.pick(self.given)),
            **ServerOptions.pick(self.given),
        )


def _check(options: ServerOptions, cluster: Cluster | None) -> None:
    """Raise what a start would, short of binding a port, reaching the cluster or reading a model."""
    access.check(options)
    if cluster is not None:
        access.read_token(Path(cluster.token_file))
    for name in options.applications:
        options.model_of(name).map_paths(_require_file)
    terminal.say(f"The settings are valid for {', '.join(options.applications)}. No model was loaded.")


def _require_file(name: str) -> str:
    """Refuse a name that cannot be the hub's, and is not a file either. A voice may end in `#SPEAKER`."""
    path = os.path.expanduser(name.partition("#")[0])  # noqa: PTH111
    is_file = path.startswith(("/", ".")) or path.endswith((".safetensors", ".onnx"))
    if is_file and not (os.path.lexists(name) or os.path.lexists(path)):
        raise OptionError(f"there is no file or folder {name}")
    return name


def _by_application(flag: str, values: tuple[str, ...], served: Collection[str]) -> dict[str, str]:
    """Parse `[NAME=]VALUE`. Only an application's name is a prefix, since a path may hold `=`."""
    assigned: dict[str, str] = {}
    for text in values:
        name, equals, value = text.partition("=")
        if not (equals and name in MODALITIES):
            if len(served) > 1:
                choices = " or ".join(f"{flag} {name}={text}" for name in served)
                raise OptionError(f"with several applications, say which one {flag} is for: {choices}")
            (name,), value = served, text
        if name not in served:
            raise OptionError(f"{flag} {text} is for {name}, which is not being served")
        if name in assigned:
            raise OptionError(f"{flag} is given twice for {name}")
        if not value:
            raise OptionError(f"{flag} has no value for {name}")
        assigned[name] = value
    return assigned


@contextlib.contextmanager
def stop_signals() -> Iterator[tuple[threading.Event, threading.Event]]:
    """Two events: `stop`, set by any signal, and `force`, set by all but a first SIGTERM, to skip draining.

    They are events rather than an exception, which could land in the middle of clearing up. After Ctrl-C,
    the command exits with 130 once the block has ended.
    """
    from foretell.services.launcher import Stopped

    stop, force = threading.Event(), threading.Event()
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        if stop.is_set() or number != signal.SIGTERM:
            force.set()
        stop.set()

    for number in _STOP_SIGNALS:
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, handle)
    with contextlib.suppress(Stopped):
        yield stop, force
    if signal.SIGINT in received:
        sys.exit(interrupt.STATUS)
