"""The options of `foretell speak`."""

import sys
from typing import Annotated, Literal

import typer

from foretell.api.errors import OptionError
from foretell.api.speak import SpeakOptions
from foretell.cli.batch import STDIN
from foretell.cli.grammar.control import ReportFormat
from foretell.cli.grammar.shared import DRAFTS, Bits, Device, Server, Threads, choose_model


def speak(
    text: Annotated[
        str, typer.Argument(metavar="TEXT", help="What to say; - reads standard input as it comes.")
    ],
    output: Annotated[
        str,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .wav, .flac, .opus or .pcm file; - is raw PCM on standard output.",
        ),
    ] = STDIN,
    output_format: ReportFormat = "text",
    accept: Annotated[
        Literal["exact", "groups"] | None,
        typer.Option(help="groups also accepts drafts that sound alike, and is lossy. [default: groups]"),
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="[default: the model's]")] = None,
    draft: Annotated[
        str, typer.Option(help=f"{', '.join(DRAFTS['tts'])}, or a file from `foretell train speech-drafter`.")
    ] = "auto",
    seed: Annotated[int, typer.Option(help="Seeds sampling.")] = 0,
    server: Server = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="A Llasa or NeuTTS model, by hub name or folder. [default: reports, a demonstration]"
        ),
    ] = None,
    precision: Bits = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Turn text into speech."""
    engine, request_draft = choose_model(
        "tts", server, draft, model=model, precision=precision, device=device, threads=threads
    )
    options = SpeakOptions(draft=request_draft, accept=accept, temperature=temperature, seed=seed)
    if output == STDIN and output_format == "json":
        raise OptionError("--format json needs standard output, so name a file with -o")
    if output == STDIN and sys.stdout.isatty():
        raise OptionError("a terminal cannot show sound: name a file with -o, or pipe it to a player")

    from foretell.cli.speak import run

    raise typer.Exit(run(text, output, options, engine, as_json=output_format == "json"))
