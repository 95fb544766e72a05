"""`foretell transcribe`."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import foretell
from foretell.api.errors import ForetellError, OptionError
from foretell.api.events import Event, Final, Transcript
from foretell.api.options import AudioFormat, ModelOptions, TranscribeOptions
from foretell.api.timing import charged
from foretell.cli import batch, output, terminal
from foretell.cli.display import Display
from foretell.media.microphone import open_microphone
from foretell.media.source import Audio, open_audio, paced

if TYPE_CHECKING:
    from foretell import Client, Transcriber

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

    def __post_init__(self) -> None:
        if self.microphone == bool(self.files):
            raise OptionError("give one or more files, - for standard input, or --mic alone")
        if self.microphone and (self.audio_format != AudioFormat() or self.options.split_channels):
            raise OptionError("--encoding, --audio-track and --split-channels do not apply to --mic")
        batch.check(self.files, self.output_format)


def run(job: Job, model: ModelOptions | str) -> int:
    """Transcribe with a model in this process, or at a server's address. Return the exit status."""
    with batch.open_engine(model, lambda options: foretell.Transcriber(options)) as engine:
        return batch.exit_status(_transcribe(engine, job, name) for name in job.files or [_MICROPHONE])


def _transcribe(engine: "Client | Transcriber", job: Job, name: str) -> bool:
    out = output.create(job.output_format, name, job.options, several=len(job.files) > 1, live=job.live)
    try:
        with contextlib.ExitStack() as stack:
            started = time.perf_counter()
            audio = stack.enter_context(_open(job, name))
            opening = time.perf_counter() - started
            if job.microphone:
                chunks = stack.enter_context(_until_interrupt(audio.chunks))
                terminal.say("Listening. Ctrl-C ends.")
            else:
                chunks = paced(audio, realtime=job.realtime) if job.live else audio.chunks
            named: dict[str, Any] = {} if job.stream_name is None else {"name": job.stream_name}
            events = engine.stream(chunks, audio.format, job.options, live=job.live, **named)
            stack.callback(events.close)
            display = stack.enter_context(Display(name, audio.duration, live=job.live))
            transcript = Transcript.from_events(_shown(events, out, display))
    except ForetellError as error:
        batch.write(out.error(batch.report(name, error)))
        return False
    batch.write(out.end(charged(transcript, opening)))
    return True


def _open(job: Job, name: str) -> Audio:
    if job.microphone:
        return open_microphone()
    source = batch.standard_input() if name == batch.STDIN else name
    return open_audio(source, job.audio_format, split_channels=job.options.split_channels)


def _shown(events: Iterable[Event], out: output.Output, display: Display) -> Iterator[Event]:
    for event in events:
        display.note(event)
        if isinstance(event, Final) and event.text:
            display.clear()
            batch.write(out.final(event))
        display.draw()
        yield event


@contextlib.contextmanager
def _until_interrupt(chunks: Iterator[bytes]) -> Iterator[Iterator[bytes]]:
    """The first Ctrl-C ends the audio, so that its last utterance is finished. A second one stops at once."""
    interrupted = threading.Event()

    def interrupt(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def taken() -> Iterator[bytes]:
        for chunk in chunks:
            yield chunk
            if interrupted.is_set():
                return

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        yield taken()
    finally:
        signal.signal(signal.SIGINT, previous)
