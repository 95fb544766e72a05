"""The options of `foretell serve` and `foretell node`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from foretell.api.errors import OptionError
from foretell.api.extras import require_server_extra
from foretell.cli.grammar.shared import (
    DRAFTS,
    Bits,
    Device,
    Head,
    LanguageModel,
    Threads,
    check_drafter,
    given,
)
from foretell.services.config import APPLICATIONS, Cluster, Node, ServerOptions, select_applications


def serve(
    applications: Annotated[
        list[str] | None, typer.Argument(metavar="NAME", help="Any of asr, vlm, vla and tts. [default: asr]")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Settings in TOML. Flags override it.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="The address of both ports. [default: 127.0.0.1]")] = None,
    grpc_port: Annotated[int | None, typer.Option(help="0 picks a free port. [default: 50051]")] = None,
    http_port: Annotated[int | None, typer.Option(help="0 picks a free port. [default: 8000]")] = None,
    api_keys_file: Annotated[str | None, typer.Option(metavar="FILE", help="Keys, one a line.")] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Listen beyond loopback without keys.")
    ] = False,
    tls_certificate: Annotated[str | None, typer.Option(metavar="FILE", help="PEM, for both ports.")] = None,
    tls_key: Annotated[str | None, typer.Option(metavar="FILE", help="The certificate's key.")] = None,
    cluster: Annotated[
        str | None,
        typer.Option(metavar="IP:PORT", help="Deploy on the Ray cluster whose head this machine is."),
    ] = None,
    token_file: Annotated[str | None, typer.Option(metavar="FILE", help="That cluster's secret.")] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]MODEL",
            help="A hub name, a folder or a policy's file. With several applications, vlm=MODEL. Repeatable.",
        ),
    ] = None,
    draft: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]FILE",
            help="A file from `foretell train`, or a smaller Whisper. Named as --model is.",
        ),
    ] = None,
    lm: LanguageModel = None,
    head: Head = None,
    precision: Bits = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Serve models over gRPC and HTTP until Ctrl-C. SIGTERM lets open streams finish first."""
    require_server_extra("`foretell serve`", "ray")
    from foretell.cli.serve import run
    from foretell.services.config_file import read_config

    base = ServerOptions() if config is None else read_config(config)
    selected = select_applications(applications or [*base.applications])
    names = list(selected)
    models, drafters = _assign("--model", model, names), _assign("--draft", draft, names)
    for name, drafter in drafters.items():
        if drafter in DRAFTS[name]:
            instead = (
                "a policy takes no drafter file" if name == "vla" else "a server takes a file or a model"
            )
            raise OptionError(f"--draft {drafter} is for each request to choose; {instead}")
        check_drafter(name, drafter)
    speech = given(language_model=lm, head=head)
    if speech and "asr" not in names:
        raise OptionError("--lm and --head apply to asr, which is not being served")
    shared = given(precision=precision, device=device, threads=threads)
    model_options = {
        name: replace(
            base.model_of(name),
            **given(model=models.get(name), drafter=drafters.get(name)),
            **shared,
            **(speech if name == "asr" else {}),
        )
        for name in names
    }
    access = given(
        api_keys_file=api_keys_file,
        tls_certificate=tls_certificate,
        tls_key=tls_key,
        allow_anonymous=allow_anonymous or None,
    )
    options = replace(
        base,
        applications=selected,
        model=model_options,
        scaling={name: scaling for name, scaling in base.scaling.items() if name in names},
        access=replace(base.access, **access),
        **given(host=host, grpc_port=grpc_port, http_port=http_port),
    )
    if (cluster is None) != (token_file is None):
        raise OptionError("--cluster and --token-file must be given together")
    run(
        options,
        Cluster(head=cluster, token_file=token_file)
        if cluster is not None and token_file is not None
        else None,
    )


def node(
    head: Annotated[str, typer.Argument(metavar="IP:PORT", help="The head node's address.")],
    token_file: Annotated[str, typer.Option(metavar="FILE", help="The secret that the nodes share.")],
    worker: Annotated[
        str | None,
        typer.Option(metavar="IP", help="Join as a worker with this address. [default: be the head]"),
    ] = None,
    cpus: Annotated[int | None, typer.Option(help="To offer to replicas. [default: all]")] = None,
    gpus: Annotated[int | None, typer.Option(help="To offer to replicas. [default: all]")] = None,
    dashboard_port: Annotated[
        int | None, typer.Option(help="Open Ray's dashboard on loopback, for `serve deploy`.")
    ] = None,
) -> None:
    """Run one node of a Ray cluster until Ctrl-C."""
    require_server_extra("`foretell node`", "ray")
    from foretell.cli.serve import run_node

    own = Node(worker_ip=worker, cpus=cpus, gpus=gpus, dashboard_port=dashboard_port)
    run_node(Cluster(head=head, token_file=token_file), own)


def _assign(flag: str, values: list[str] | None, served: list[str]) -> dict[str, str]:
    """Each value by its application. Only an application's name is a prefix, since a path may hold `=`."""
    assigned: dict[str, str] = {}
    for text in values or ():
        name, equals, value = text.partition("=")
        if not (equals and name in APPLICATIONS):
            if len(served) > 1:
                choices = " or ".join(f"{flag} {name}={text}" for name in served)
                raise OptionError(f"with several applications, say which one {flag} is for: {choices}")
            name, value = served[0], text
        if name not in served:
            raise OptionError(f"{flag} {text} is for {name}, which is not being served")
        if name in assigned:
            raise OptionError(f"{flag} is given twice for {name}")
        if not value:
            raise OptionError(f"{flag} has no value for {name}")
        assigned[name] = value
    return assigned
