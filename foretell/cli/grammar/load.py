"""The options of `foretell load`."""

from typing import Annotated, Literal

import typer

from foretell.api.options import TranscribeOptions
from foretell.cli.grammar.shared import Language, languages
from foretell.client.load.results import Targets

_DEFAULT = Targets()


def load(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="Recordings of speech to play.")],
    server: Annotated[str, typer.Option(metavar="HOST:PORT", help="A server of your own.")],
    streams: Annotated[
        int | None, typer.Option(help="Live streams at once. [default: find the most that meet the targets]")
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long each stream plays.")] = 60.0,
    final_seconds: Annotated[
        float, typer.Option(help="The target for p95 from the end of speech to the final.")
    ] = _DEFAULT.final_seconds,
    partial_seconds: Annotated[
        float, typer.Option(help="The target for the worst gap between partials.")
    ] = _DEFAULT.partial_seconds,
    cores: Annotated[float | None, typer.Option(help="The server's cores or GPUs, to divide by.")] = None,
    language: Language = None,
    output_format: Annotated[
        Literal["text", "json"], typer.Option("--format", help="What to print.")
    ] = "text",
) -> None:
    """Find how many live streams a server carries."""
    from foretell.cli.load import Job, run

    job = Job(
        files=tuple(files),
        server=server,
        streams=streams,
        seconds=seconds,
        targets=Targets(final_seconds=final_seconds, partial_seconds=partial_seconds),
        cores=cores,
        options=TranscribeOptions(languages=languages(language)),
        as_json=output_format == "json",
    )
    raise typer.Exit(run(job))
