"""The options of `foretell transcribe`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from foretell.api.errors import OptionError
from foretell.api.options import AudioFormat, Encoding, Task, TranscribeOptions
from foretell.cli.grammar.shared import (
    DRAFTS,
    Bits,
    Device,
    Head,
    Language,
    LanguageModel,
    OutputFormat,
    Server,
    Threads,
    choose_model,
    given,
    languages,
)
from foretell.cli.hot_words import parse_hot_words, read_hot_words

_DEFAULT = TranscribeOptions()
_DRAFTS = ", ".join(DRAFTS["asr"])


def transcribe(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="FILE", help="Audio or video files; - is standard input.")
    ] = None,
    mic: Annotated[bool, typer.Option("--mic", help="Caption the microphone until Ctrl-C.")] = False,
    output_format: OutputFormat = "text",
    language: Language = None,
    task: Annotated[Task, typer.Option(help="translate writes English.")] = _DEFAULT.task,
    prompt: Annotated[str, typer.Option(help="Names, spellings or a style for the model to follow.")] = "",
    hot_word: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT[:WEIGHT]", help="A word or phrase to prefer. Repeatable."),
    ] = None,
    hot_words: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Hot words, one a line. Repeatable.")
    ] = None,
    beam: Annotated[
        int | None, typer.Option(help="Hypotheses to keep; 1 is greedy. [default: the model's choice]")
    ] = None,
    fusion_seconds: Annotated[
        float, typer.Option(help="The language model's time for an utterance; 0 leaves it out.")
    ] = _DEFAULT.fusion_seconds,
    label_context: Annotated[
        bool, typer.Option(help="Let a CTC model's head read the earlier labels of a live utterance.")
    ] = _DEFAULT.label_context,
    words: Annotated[bool, typer.Option("--words", help="Add each word's time to JSON.")] = False,
    window: Annotated[
        Literal["fit", "full"], typer.Option(help="Encode just the audio, or all 30 s.")
    ] = _DEFAULT.window,
    retry: Annotated[bool, typer.Option(help="Decode again after a loop or a lost ending.")] = _DEFAULT.retry,
    audio_track: Annotated[
        int | None,
        typer.Option(metavar="N", help="Which audio track to read, from 0. [default: the file's default]"),
    ] = None,
    split_channels: Annotated[bool, typer.Option("--split-channels", help="Keep channels apart.")] = False,
    live: Annotated[bool, typer.Option("--live", help="Use the streaming path, at full speed.")] = False,
    realtime: Annotated[bool, typer.Option("--realtime", help="As --live, at speaking pace.")] = False,
    endpoint: Annotated[
        float, typer.Option(help="Seconds of pause that end a live utterance.")
    ] = _DEFAULT.endpoint_seconds,
    encoding: Annotated[Encoding, typer.Option(help="Anything but container is raw samples.")] = "container",
    sample_rate: Annotated[int | None, typer.Option(help="Of raw samples. [default: 16000]")] = None,
    channels: Annotated[int | None, typer.Option(help="Of raw samples. [default: 1]")] = None,
    draft: Annotated[
        str, typer.Option(help=f"{_DRAFTS}, a file from `foretell train`, or a smaller Whisper.")
    ] = _DEFAULT.draft,
    seed: Annotated[int, typer.Option(help="Seeds the retry after a repetition loop.")] = _DEFAULT.seed,
    server: Server = None,
    name: Annotated[
        str | None, typer.Option(help="With --server, the stream name that overlays follow.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="Whisper or wav2vec2, by hub name or folder. [default: openai/whisper-base]"),
    ] = None,
    lm: LanguageModel = None,
    head: Head = None,
    precision: Bits = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Turn speech into text."""
    hardware = given(precision=precision, device=device, threads=threads)
    engine, request_draft = choose_model(
        "asr", server, draft, model=model, language_model=lm, head=head, **hardware
    )
    if name is not None and server is None:
        raise OptionError("--name needs --server")
    raw = given(sample_rate=sample_rate, channels=channels)
    if raw and encoding == "container":
        raise OptionError("--sample-rate and --channels describe raw samples, and need --encoding")
    listed = [word for path in hot_words or () for word in read_hot_words(path)]
    options = TranscribeOptions(
        languages=languages(language),
        task=task,
        prompt=prompt,
        words=words,
        window=window,
        retry=retry,
        split_channels=split_channels,
        endpoint_seconds=endpoint,
        draft=request_draft,
        seed=seed,
        hot_words=(*listed, *parse_hot_words(hot_word or ())),
        beam=beam,
        fusion_seconds=fusion_seconds,
        label_context=label_context,
    )
    if beam == 1 and any(word.weight for word in options.hot_words):
        raise OptionError("hot words need a beam of 2 or more")

    from foretell.cli.transcribe import Job, run

    job = Job(
        files=tuple(files or ()),
        microphone=mic,
        audio_format=AudioFormat(encoding=encoding, track=audio_track, **raw),
        options=options,
        live=live or realtime or mic,
        realtime=realtime,
        output_format=output_format,
        stream_name=name,
        hot_word_files=tuple(hot_words or ()),
    )
    raise typer.Exit(run(job, engine))
