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
from foretell.api.events import Done, Event, Final, SpeechStarted, Stats, Transcript, add_seconds
from foretell.api.modalities import ASR
from foretell.api.options import AudioFormat, TranscribeOptions
from foretell.api.schema import option
from foretell.cli import files, terminal
from foretell.cli.batch import BatchCommand, Task
from foretell.cli.destination import SUBTITLES
from foretell.cli.display import Display
from foretell.cli.folders import AUDIO, RAW_AUDIO, VIDEO, Input
from foretell.cli.hot_words import parse_hot_words, read_hot_words
from foretell.cli.output import Output, json_line
from foretell.media.cues import CueBuilder
from foretell.media.microphone import open_microphone
from foretell.media.source import Audio, open_audio, paced

_MICROPHONE = "microphone"


@dataclass(frozen=True, kw_only=True)
class TranscribeCommand(BatchCommand["foretell.Transcriber"]):
    modality = ASR

    inputs: tuple[str, ...] = option(
        (), "Audio or video files, or folders of them; - is standard input.", flag="FILE", is_path=True
    )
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
        if (self.options.speech_events or self.options.semantic_endpoint) and not self.live:
            raise OptionError("--speech-events and --semantic-endpoint need --live, --realtime or --mic")
        if self.options.beam == 1 and any(word.weight for word in self.options.hot_words):
            raise OptionError("hot words need a beam of 2 or more")

    def run(self) -> int:
        # Its warnings are printed below, with their input's name.
        logging.getLogger("foretell.media.timeline").setLevel(logging.ERROR)
        if self.mic:
            inputs = [Input(_MICROPHONE, Path(_MICROPHONE), stream=True)]
        elif self.audio_format.encoding == "container":
            inputs = self.find_in_folders("audio or video", AUDIO | VIDEO, self.probe)
        else:  # Any bytes pass for raw samples, so only a name can tell.
            inputs = self.find_in_folders("raw audio", RAW_AUDIO, None)
        return self.run_tasks([[each] for each in inputs], self.hot_word_files)

    def probe(self, name: str) -> None:
        self._open(name).close()

    def process(self, task: Task) -> int:
        (name,), output, started = task.names, TranscriptOutput(task, self), time.perf_counter()
        with output.closed_on_interrupt():
            if task.error is not None:
                output.close(task.error)
                return 1
            if self.mic:
                return self._transcribe_microphone(output)
            try:
                audio = self._open(name)
            except InputError as error:
                return output.fail([name], error)
            open_seconds = time.perf_counter() - started
            with audio:
                chunks = paced(audio, realtime=self.realtime) if self.live else audio.chunks
                return self._stream(name, replace(audio, chunks=chunks), output, open_seconds)

    def _transcribe_microphone(self, output: "TranscriptOutput") -> int:
        """The first Ctrl-C ends the audio, so that its last utterance is finished. A second stops at once."""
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
        options = self.options
        if SUBTITLES & {*output.formats}:
            options = replace(options, words=True)
            channels = audio.format.channels if options.split_channels else None
            # Cues are better if they wait for the next utterance, which only a reader of live output minds.
            live = self.live and self.destination.is_standard_output
            output.cues = CueBuilder(self.subtitles, channels=channels, live=live, duration=audio.duration)
        try:
            events = engine.stream(
                _with_warnings(name, audio), audio.format, options, live=self.live, **named
            )
            with contextlib.closing(events), interrupt.finishing(display.close), display:
                transcript = Transcript.from_events(_show(events, output, display), audio.warnings)
            output.fields = asdict(add_seconds(transcript, open_seconds))
            output.close()
        except ForetellError as error:
            return output.fail([name], error)
        return 0


class TranscriptOutput(Output):
    """JSON too is written as the finals arrive, unless a file's channels must first be put in order."""

    def __init__(self, task: Task, command: TranscribeCommand) -> None:
        self._options = options = command.options
        super().__init__(task.to, task.label, tag_channels=options.split_channels)
        self.cues: CueBuilder | None = None
        self._json_start = json_line({"file": task.names[0]}).removesuffix("}\n")
        self._streams_json = "json" in self.formats and (command.live or not options.split_channels)
        self._in_segments = False
        self._finals: list[Final] = []

    @interrupt.deferred()
    def add(self, final: Final) -> None:
        channel = f"[Channel {final.channel}] " if self._options.split_channels else ""
        self.write_text(terminal.plain(channel + final.text) + "\n")
        if self.cues is not None:
            self.write_cues(self.cues.add(final))
        if "json" in self.formats:
            self._finals.append(final)
        for segment in final.segments if self._streams_json else ():
            separator = ", " if self._in_segments else f'{self._json_start}, "segments": ['
            self._write("json", separator + json_line(asdict(segment)).rstrip())
            self._in_segments = True

    @interrupt.deferred()
    def close(self, error: str | None = None) -> None:
        """The cues that were waiting for more speech are written, after an error too."""
        if self.cues is not None and (cues := self.cues.flush(self.fields.get("duration", 0))):
            self.write_cues(cues)
        super().close(error)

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
        elif isinstance(event, SpeechStarted):
            display.clear()
            terminal.say(f"Speech at {event.end:.2f} s, on channel {event.channel}.")
        display.draw()
        yield event


def _until(stop: threading.Event, chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk
        if stop.is_set():
            return
