"""`foretell transcribe`."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import foretell
from foretell.api import interrupt
from foretell.api.errors import ForetellError, InputError, OptionError
from foretell.api.events import Done, Event, Final, Stats, Transcript, add_seconds
from foretell.api.modalities import ASR
from foretell.api.options import AudioFormat, TranscribeOptions
from foretell.api.schema import option
from foretell.cli import files, terminal
from foretell.cli.command import ModelCommand
from foretell.cli.display import Display
from foretell.cli.hot_words import parse_hot_words, read_hot_words
from foretell.cli.output import Format, Output, json_line, write
from foretell.media.microphone import open_microphone
from foretell.media.source import Audio, open_audio, paced

_MICROPHONE = "microphone"


@dataclass(frozen=True, kw_only=True)
class TranscribeCommand(ModelCommand["foretell.Transcriber"]):
    modality = ASR
    finishes_output = True

    inputs: tuple[str, ...] = option(
        (), "Audio or video files; - is standard input.", flag="FILE", is_path=True
    )
    format: Format = option("text", "What to print.")
    mic: bool = option(
        False, "Caption the microphone. Ctrl-C finishes the utterance; a second stops at once."
    )
    live: bool = option(False, "Use the streaming path, as fast as it takes the audio.")
    realtime: bool = option(False, "As `--live`, at speaking pace.")
    hot_word: tuple[str, ...] = option((), "A word or phrase to prefer.", metavar="TEXT[:WEIGHT]")
    hot_word_files: tuple[Path, ...] = option((), "Hot words, one a line.", flag="--hot-words")
    name: str | None = option(None, "With `--server`, the name by which overlays follow the stream.")
    options: TranscribeOptions
    audio_format: AudioFormat

    @classmethod
    def from_flags(cls, given: dict[str, Any]) -> Self:
        listed = [word for path in given.get("hot_word_files", ()) for word in read_hot_words(path)]
        if given.keys() & {"hot_word_files", "hot_word"}:  # Otherwise a server's own apply.
            given["hot_words"] = (*listed, *parse_hot_words(given.get("hot_word", ())))
        given["live"] = bool(given.keys() & {"live", "realtime", "mic"})
        return super().from_flags(given)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mic == bool(self.inputs):
            raise OptionError("give one or more files, - for standard input, or --mic alone")
        if self.mic and (self.audio_format != AudioFormat() or self.options.split_channels):
            raise OptionError("--encoding, --audio-track and --split-channels do not apply to --mic")
        if self.audio_format.encoding == "container" and self.given.keys() & {"sample_rate", "channels"}:
            raise OptionError("--sample-rate and --channels describe raw samples, and need --encoding")
        if self.name is not None and self.server is None:
            raise OptionError("--name needs --server")
        if self.options.beam == 1 and any(word.weight for word in self.options.hot_words):
            raise OptionError("hot words need a beam of 2 or more")
        files.check_inputs(self.inputs, self.format)

    def run(self) -> int:
        logging.getLogger("foretell.media.timeline").setLevel(
            logging.ERROR
        )  # They are printed by name below.
        files.protect_inputs([*self.inputs, *self.hot_word_files, *files.model_files(self.model)])
        if self.mic:
            return self._transcribe_microphone()
        errors = files.probe_inputs(self.inputs, lambda name: self._open(name).close())
        return max(self._transcribe_file(name, errors.get(name)) for name in self.inputs)

    def _transcribe_file(self, name: str, known_error: str | None) -> int:
        output, started = TranscriptOutput(name, self), time.perf_counter()
        with output.closed_on_interrupt():
            if known_error is not None:
                output.close(known_error)
                return 1
            try:
                audio = self._open(name)
            except InputError as error:
                return output.fail([name], error)
            open_seconds = time.perf_counter() - started
            with audio:
                chunks = paced(audio, realtime=self.realtime) if self.live else audio.chunks
                return self._stream(name, replace(audio, chunks=chunks), output, open_seconds)

    def _transcribe_microphone(self) -> int:
        """The first Ctrl-C ends the audio, so that its last utterance is finished. A second stops at once."""
        output = TranscriptOutput(_MICROPHONE, self)
        with output.closed_on_interrupt():
            try:
                open_microphone().close()  # A check only, or it would record while the model loads.
                _, audio = self.engine, open_microphone()
            except InputError as error:
                return output.fail([_MICROPHONE], error)
            with audio, interrupt.graceful() as stop:
                terminal.say("Listening. Ctrl-C ends.")
                status = self._stream(_MICROPHONE, replace(audio, chunks=_until(stop, audio.chunks)), output)
        return interrupt.STATUS if stop.is_set() else status

    def _open(self, name: str) -> Audio:
        """Open an input and decode its first samples, since a header alone does not show that it has any."""
        source = files.standard_input() if name == files.STDIO else name
        audio = open_audio(source, self.audio_format, split_channels=self.options.split_channels)
        if self.live and files.is_stream(name):  # Its writer may be waiting for the model to be ready.
            return audio
        first = list(itertools.islice(audio.chunks, 1))
        return replace(audio, chunks=itertools.chain(first, audio.chunks))

    def _stream(self, name: str, audio: Audio, output: "TranscriptOutput", open_seconds: float = 0.0) -> int:
        engine = self.engine  # A model that cannot load ends the command, and not just this input.
        named: dict[str, Any] = {} if self.name is None else {"name": self.name}
        display = Display(name, audio.duration, live=self.live)
        try:
            events = engine.stream(
                _with_warnings(name, audio), audio.format, self.options, live=self.live, **named
            )
            with contextlib.closing(events), interrupt.finishing(display.close), display:
                transcript = Transcript.from_events(_show(events, output, display), audio.warnings)
        except ForetellError as error:
            return output.fail([name], error)
        output.fields = asdict(add_seconds(transcript, open_seconds))
        output.close()
        return 0


class TranscriptOutput(Output):
    """JSON too is written as the finals arrive, unless a file's channels must first be put in order."""

    def __init__(self, name: str, command: TranscribeCommand) -> None:
        self._options = options = command.options
        label = name if len(command.inputs) > 1 else None
        super().__init__(command.format, label, tag_channels=options.split_channels)
        self._json_start = json_line({"file": name}).removesuffix("}\n")
        self._streams_json = self.format == "json" and (command.live or not options.split_channels)
        self._in_segments = False
        self._finals: list[Final] = []

    @interrupt.deferred()
    def add(self, final: Final) -> None:
        channel = f"[Channel {final.channel}] " if self._options.split_channels else ""
        self.write_text(terminal.plain(channel + final.text) + "\n")
        self.write_cues(final.segments)
        if self.format == "json":
            self._finals.append(final)
        for segment in final.segments if self._streams_json else ():
            separator = ", " if self._in_segments else f'{self._json_start}, "segments": ['
            write(separator + json_line(asdict(segment)).rstrip())
            self._in_segments = True

    def _json_ending(self, error: dict[str, str]) -> str:
        """After an error, what was recognized before it is kept beside it."""
        fields = self.fields
        if self._finals and not fields:
            so_far = asdict(Transcript.from_events([*self._finals, Done(duration=0, stats=Stats())]))
            fields = {name: so_far[name] for name in ("text", "segments", "words")}
        if not self._options.words:
            fields.pop("words", None)
        if self._in_segments:
            del fields["segments"]
        return (
            f"{']' if self._in_segments else self._json_start}, {json_line(fields | error).removeprefix('{')}"
        )


def _with_warnings(name: str, audio: Audio) -> Iterator[bytes]:
    """The audio's chunks. Each warning about it is printed when it arises."""
    printed = 0
    for chunk in audio.chunks:
        for warning in audio.warnings[printed:]:
            terminal.say(terminal.plain(f"warning: {name}: {warning}"))
            printed += 1
        yield chunk


def _show(events: Iterable[Event], output: TranscriptOutput, display: Display) -> Iterator[Event]:
    """Pass the events on, after printing each final and redrawing the terminal."""
    for event in events:
        display.update(event)
        if isinstance(event, Final) and event.text:
            display.clear()
            output.add(event)
        display.draw()
        yield event


def _until(stop: threading.Event, chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk
        if stop.is_set():
            return
