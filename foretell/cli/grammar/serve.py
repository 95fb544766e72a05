"""The options of `foretell serve`."""

from typing import Annotated

import typer

from foretell.api.errors import OptionError
from foretell.api.options import ModelOptions
from foretell.cli.grammar.shared import (
    DRAFTS,
    Bits,
    Device,
    Head,
    LanguageModel,
    Model,
    Threads,
    check_drafter,
    given,
)


def serve(
    applications: Annotated[list[str] | None, typer.Argument(metavar="NAME", help="[default: asr]")] = None,
    host: Annotated[str, typer.Option(help="The address of both ports.")] = "127.0.0.1",
    grpc_port: Annotated[int, typer.Option(help="0 picks a free port.")] = 50051,
    http_port: Annotated[int, typer.Option(help="0 picks a free port.")] = 8000,
    model: Model = None,
    draft: Annotated[
        str | None,
        typer.Option(metavar="FILE|MODEL", help="A file from `foretell train`, or a smaller Whisper."),
    ] = None,
    lm: LanguageModel = None,
    head: Head = None,
    precision: Bits = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Serve models over gRPC until Ctrl-C."""
    from foretell.cli.serve import run
    from foretell.services.config import ServerOptions, select_applications

    if draft in DRAFTS:
        raise OptionError(f"--draft {draft} is for each request to choose; a server takes a file or a model")
    if draft is not None:
        check_drafter(draft)
    loaded = given(model=model, drafter=draft, language_model=lm, head=head)
    run(
        ServerOptions(
            applications=select_applications(applications or []),
            host=host,
            grpc_port=grpc_port,
            http_port=http_port,
            model=ModelOptions(**loaded, **given(precision=precision, device=device, threads=threads)),
        )
    )
