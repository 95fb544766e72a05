"""The command line's grammar. Commands import their work when they run, so that `--help` is quick."""

import sys
from typing import Annotated, Any

import typer

from foretell.api.errors import ForetellError, OptionError
from foretell.api.options import (
    AudioFormat,
    Encoding,
    ModelOptions,
    Precision,
    Task,
    TranscribeOptions,
    Window,
)
from foretell.cli import terminal
from foretell.cli.output import Format

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)

_DEFAULT = TranscribeOptions()

Model = Annotated[str | None, typer.Option(help="A hub name or a folder. [default: openai/whisper-base]")]
Bits = Annotated[Precision | None, typer.Option(help="[default: int8 on a CPU, bf16 on CUDA]")]
Device = Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N. [default: auto]")]
Threads = Annotated[int | None, typer.Option(help="CPU threads for the model. [default: one a core]")]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"foretell {version('foretell')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Streaming inference that drafts several tokens and verifies them in one pass."""


@app.command()
def transcribe(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="FILE", help="Audio or video files; - is standard input.")
    ] = None,
    mic: Annotated[bool, typer.Option("--mic", help="Caption the microphone until Ctrl-C.")] = False,
    output_format: Annotated[Format, typer.Option("--format", help="What to print.")] = "text",
    language: Annotated[
        str | None, typer.Option(help="A code such as en, or several to choose among: en,fr. [default: any]")
    ] = None,
    task: Annotated[Task, typer.Option(help="translate writes English.")] = _DEFAULT.task,
    prompt: Annotated[str, typer.Option(help="Names, spellings or a style for the model to follow.")] = "",
    words: Annotated[bool, typer.Option("--words", help="Add each word's time to JSON.")] = False,
    window: Annotated[Window, typer.Option(help="Encode just the audio, or all 30 s.")] = _DEFAULT.window,
    retry: Annotated[bool, typer.Option(help="Decode again after a loop or a lost ending.")] = _DEFAULT.retry,
    split_channels: Annotated[bool, typer.Option("--split-channels", help="Keep channels apart.")] = False,
    live: Annotated[bool, typer.Option("--live", help="Use the streaming path, at full speed.")] = False,
    realtime: Annotated[bool, typer.Option("--realtime", help="As --live, at speaking pace.")] = False,
    endpoint: Annotated[
        float, typer.Option(help="Seconds of pause that end a live utterance.")
    ] = _DEFAULT.endpoint_seconds,
    encoding: Annotated[Encoding, typer.Option(help="Anything but container is raw samples.")] = "container",
    sample_rate: Annotated[int | None, typer.Option(help="Of raw samples. [default: 16000]")] = None,
    channels: Annotated[int | None, typer.Option(help="Of raw samples. [default: 1]")] = None,
    draft: Annotated[str, typer.Option(help="auto, none or a drafter's name.")] = _DEFAULT.draft,
    seed: Annotated[int, typer.Option(help="Seeds the retry after a repetition loop.")] = _DEFAULT.seed,
    server: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Use this server's model.")] = None,
    model: Model = None,
    precision: Bits = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Turn speech into text."""
    from foretell.cli.transcribe import Job, run

    own = _given(model=model, precision=precision, device=device, threads=threads)
    if server is not None and own:
        raise OptionError(f"--{next(iter(own))} cannot be used with --server: give it to `foretell serve`")
    raw = _given(sample_rate=sample_rate, channels=channels)
    if raw and encoding == "container":
        raise OptionError("--sample-rate and --channels describe raw samples, and need --encoding")
    options = TranscribeOptions(
        languages=() if language is None else tuple(code.strip() for code in language.split(",")),
        task=task,
        prompt=prompt,
        words=words,
        window=window,
        retry=retry,
        split_channels=split_channels,
        endpoint_seconds=endpoint,
        draft=draft,
        seed=seed,
    )
    job = Job(
        files=tuple(files or ()),
        microphone=mic,
        audio_format=AudioFormat(encoding=encoding, **raw),
        options=options,
        live=live or realtime or mic,
        realtime=realtime,
        output_format=output_format,
    )
    raise typer.Exit(run(job, ModelOptions(**own) if server is None else server))


@app.command()
def serve(
    applications: Annotated[list[str] | None, typer.Argument(metavar="NAME", help="[default: asr]")] = None,
    host: Annotated[str, typer.Option(help="The address of both ports.")] = "127.0.0.1",
    grpc_port: Annotated[int, typer.Option(help="0 picks a free port.")] = 50051,
    http_port: Annotated[int, typer.Option(help="0 picks a free port.")] = 8000,
    model: Model = None,
    precision: Bits = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Serve models over gRPC until Ctrl-C."""
    from foretell.cli.serve import run
    from foretell.services.config import ServerOptions, select_applications

    run(
        ServerOptions(
            applications=select_applications(applications or []),
            host=host,
            grpc_port=grpc_port,
            http_port=http_port,
            model=ModelOptions(**_given(model=model, precision=precision, device=device, threads=threads)),
        )
    )


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def main() -> None:
    """Exit with 1 after an error, 2 for a bad option, 130 after Ctrl-C and 141 after a broken pipe."""
    terminal.set_up()
    try:
        app(prog_name="foretell")
    except ForetellError as error:
        terminal.error(str(error))
        sys.exit(2 if isinstance(error, OptionError) else 1)
