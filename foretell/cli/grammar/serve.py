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
    Threads,
    check_drafter,
    given,
)
from foretell.services.config import APPLICATIONS, ServerOptions, select_applications


def serve(
    applications: Annotated[
        list[str] | None, typer.Argument(metavar="NAME", help="Any of asr, vlm, vla and tts. [default: asr]")
    ] = None,
    host: Annotated[str, typer.Option(help="The address of both ports.")] = "127.0.0.1",
    grpc_port: Annotated[int, typer.Option(help="0 picks a free port.")] = 50051,
    http_port: Annotated[int, typer.Option(help="0 picks a free port.")] = 8000,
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
    """Serve models over gRPC until Ctrl-C."""
    from foretell.cli.serve import run

    selected = select_applications(applications or [])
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
    options = {
        name: ModelOptions(
            model=models.get(name),
            drafter=drafters.get(name),
            **given(precision=precision, device=device, threads=threads),
            **(speech if name == "asr" else {}),
        )
        for name in names
    }
    run(
        ServerOptions(
            applications=selected, host=host, grpc_port=grpc_port, http_port=http_port, model=options
        )
    )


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
