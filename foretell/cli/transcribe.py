"""`foretell transcribe`."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import foretell
from foretell.api import interrupt
from foretell.api.errors import ForetellError, InputError, OptionError
from foretell.api.events import Event, Final, Transcript, add_seconds
from foretell.api.options import AudioFormat, ModelOptions, TranscribeOptions
from foretell.cli import batch, files, output, terminal
from foretell.cli.display import Display
from foretell.media.microphone import open_microphone
from foretell.media.source import Audio, open_audio, paced

if TYPE_CHECKING:
    from foretell import Client, Transcriber

    _Load = Callable[[], Client | Transcriber]

_MICROPHONE = "microphone"


@dataclass(frozen=True, kw_only=True)
class Job:
    files: tuple[str, ...]
    microphone: bool
    audio_format: AudioFormat
    options: TranscribeOptions
    live: bool
    realtime: bool
    output_format: output.Format
    stream_name: str | None = None
    hot_word_files: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        if self.microphone == bool(self.files):
            raise OptionError("give one or more files, - for standard input, or --mic alone")
        if self.microphone and (self.audio_format != AudioFormat() or self.options.split_channels):
            raise OptionError("--encoding, --audio-track and --split-channels do not apply to --mic")
        batch.check(self.files, self.output_format)


def run(job: Job, model: ModelOptions | str) -> int:
    """Transcribe with a model in this process, or at a server's address. Return the exit status."""
    logging.getLogger("foretell.media.timeline").setLevel(logging.ERROR)  # `_warned` adds the file's name.
    files.protect_inputs([*job.files, *job.hot_word_files, *files.model_files(model)])
    with batch.engine_on_demand(model, lambda options: foretell.Transcriber(options)) as engine:
        if job.microphone:
            return _listen(engine, job)
        refused = batch.refusals(job.files, lambda name: _open(job, name).close())
        return batch.exit_status(_transcribe(engine, job, name, refused.get(name)) for name in job.files)


def _transcribe(load: "_Load", job: Job, name: str, refusal: str | None) -> bool:
    with _output(job, name) as out:
        started = time.perf_counter()
        if refusal is None:
            try:
                audio = _open(job, name)
            except InputError as error:
                refusal = batch.report(name, error)
        if refusal is not None:
            batch.emit(out.error, refusal)
            return False
        opening = time.perf_counter() - started
        with audio:
            chunks = paced(audio, realtime=job.realtime) if job.live else audio.chunks
            return _stream(load(), job, name, replace(audio, chunks=chunks), out, opening)


def _listen(load: "_Load", job: Job) -> int:
    """The first Ctrl-C ends the audio, so that its last utterance is finished. A second one stops at once."""
    with _output(job, _MICROPHONE) as out:
        try:
            open_microphone().close()  # A check only, or it would record while the model loads.
            engine, audio = load(), open_microphone()
        except InputError as error:
            batch.emit(out.error, batch.report(_MICROPHONE, error))
            return 1
        with audio, interrupt.as_request() as stop:
            terminal.say("Listening. Ctrl-C ends.")
            succeeded = _stream(engine, job, _MICROPHONE, replace(audio, chunks=_until(stop, audio)), out)
    return interrupt.STATUS if stop.is_set() else batch.exit_status([succeeded])


@contextlib.contextmanager
def _output(job: Job, name: str) -> Iterator[output.Output]:
    out = output.create(job.output_format, name, job.options, several=len(job.files) > 1, live=job.live)
    with interrupt.finishing(lambda: batch.emit(out.interrupted)):
        yield out


def _open(job: Job, name: str) -> Audio:
    """Open an input and decode its first samples, since a header alone does not show that it has any."""
    source = batch.standard_input() if name == batch.STDIN else name
    audio = open_audio(source, job.audio_format, split_channels=job.options.split_channels)
    if job.live and batch.is_stream(name):  # Its writer may be waiting for the model to be ready.
        return audio
    first = list(itertools.islice(audio.chunks, 1))
    return replace(audio, chunks=itertools.chain(first, audio.chunks))


def _stream(
    engine: "Client | Transcriber",
    job: Job,
    name: str,
    audio: Audio,
    out: output.Output,
    opening: float = 0.0,
) -> bool:
    named: dict[str, Any] = {} if job.stream_name is None else {"name": job.stream_name}
    display = Display(name, audio.duration, live=job.live)
    try:
        events = engine.stream(_warned(name, audio), audio.format, job.options, live=job.live, **named)
        with contextlib.closing(events), interrupt.finishing(display.close), display:
            transcript = Transcript.from_events(_shown(events, out, display), audio.warnings)
    except ForetellError as error:
        batch.emit(out.error, batch.report(name, error))
        return False
    batch.emit(out.end, add_seconds(transcript, opening))
    return True


def _warned(name: str, audio: Audio) -> Iterator[bytes]:
    """The audio's chunks. Each warning about it is printed when it arises."""
    said = 0
    for chunk in audio.chunks:
        for warning in audio.warnings[said:]:
            terminal.say(terminal.plain(f"warning: {name}: {warning}"))
            said += 1
        yield chunk


def _shown(events: Iterable[Event], out: output.Output, display: Display) -> Iterator[Event]:
    for event in events:
        display.note(event)
        if isinstance(event, Final) and event.text:
            display.clear()
            batch.emit(out.final, event)
        display.draw()
        yield event


def _until(stop: threading.Event, audio: Audio) -> Iterator[bytes]:
    for chunk in audio.chunks:
        yield chunk
        if stop.is_set():
            return
