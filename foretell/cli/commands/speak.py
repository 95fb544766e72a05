"""`foretell speak`."""

import codecs
import itertools
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import foretell
from foretell.api import interrupt
from foretell.api.errors import ForetellError, InputError, OptionError
from foretell.api.events import Stats
from foretell.api.modalities import TTS
from foretell.api.schema import REQUIRED, option
from foretell.api.speak import OPENAI_VOICES, Audio, SpeakEvent, SpeakOptions, Spoken, check_input, voice_name
from foretell.cli import files, terminal
from foretell.cli.command import ModelCommand
from foretell.cli.files import STDIO
from foretell.cli.output import Output, ReportFormat, json_line
from foretell.media.writers import AudioWriter


@dataclass(frozen=True, kw_only=True)
class SpeakCommand(ModelCommand["foretell.Speaker"]):
    modality = TTS
    finishes_output = True

    text: str = option(
        REQUIRED, "What to say; - reads standard input as it comes.", flag="TEXT", is_path=True
    )
    output: str = option(
        STDIO,
        "A `.wav`, `.flac`, `.opus` or `.pcm` file. `-` is raw PCM on standard output.",
        flag="-o --output",
        is_path=True,
    )
    format: ReportFormat = option("text", "`json` prints a report, so it needs `-o`.")
    options: SpeakOptions

    @classmethod
    def from_flags(cls, given: dict[str, Any]) -> Self:
        """In this process, `--voice` alone also loads its voice."""
        model, mark, speaker = given.get("voice", "").partition("#")
        if (
            model
            and model.lower() not in OPENAI_VOICES
            and given.keys().isdisjoint({"server", "model", "voices"})
        ):
            given |= {"model": model, "voice": voice_name(model) + mark + speaker}
        return super().from_flags(given)

    def run(self) -> int:
        if self.output == STDIO and self.format == "json":
            raise OptionError("--format json needs standard output, so name a file with -o")
        if self.output == STDIO and sys.stdout.isatty():
            raise OptionError("a terminal cannot show sound: name a file with -o, or pipe it to a player")
        options, writer = self.options, None
        if self.output != STDIO:
            writer = AudioWriter(Path(self.output), options.encoding)
            if options.encoding != "s16le":
                options = replace(options, sample_rate=options.output_rate)
            options = replace(
                options, encoding="s16le"
            )  # The writer encodes it, whatever a server's default.
        inputs = [STDIO] * (self.text == STDIO) + files.model_files(self.model)
        files.protect_inputs(inputs, writer.file.path if writer else None)
        report = _SpeechOutput(self.format, writer)
        with report.closed_on_interrupt(), files.saving(writer) if writer else nullcontext():
            try:
                text = _open_text(self.text)
            except InputError as error:
                report.add_error(str(error))
            else:
                with closing(self.engine.speak(text, options)) as events:
                    report.consume(events)
            with interrupt.deferred():
                if writer:
                    writer.close()
                report.close(report.error)
                if writer and report.error is None:
                    writer.file.commit()
        return int(report.error is not None)


class _SpeechOutput(Output):
    """Writes the audio, and keeps each sentence's outcome for the JSON report."""

    def __init__(self, format: ReportFormat, writer: AudioWriter | None) -> None:
        super().__init__(format)
        self.error: str | None = None
        """The first one. Each is also printed as it arises."""
        self._writer = writer
        self._sentences: list[dict[str, object]] = []
        self._stats, self._written, self._seconds, self._sentence_start = Stats(), 0.0, 0.0, 0.0

    def consume(self, events: Iterable[SpeakEvent]) -> None:
        """A sentence that fails is reported, and the others are still said."""
        try:
            for event in events:
                if isinstance(event, Audio):
                    self._write_audio(event)
                elif isinstance(event, Spoken):
                    self._end_sentence(event)
        except OptionError:
            raise
        except ForetellError as error:
            self.add_error(str(error))

    def add_error(self, message: str) -> None:
        self.error = self.error or message
        terminal.error(terminal.plain(message))

    @interrupt.deferred()  # A sample is never cut in two.
    def _write_audio(self, audio: Audio) -> None:
        if self._writer:
            self._writer.add(audio.pcm, audio.sample_rate)
        else:
            if not self._written:  # Raw sound does not state its format, so standard error does.
                terminal.say(f"Writing raw PCM: {audio.encoding}, mono, {audio.sample_rate} Hz")
            sys.stdout.buffer.write(audio.pcm)
            sys.stdout.buffer.flush()
        self._written += audio.seconds
        self._seconds = round(self._written, 3)

    @interrupt.deferred()
    def _end_sentence(self, spoken: Spoken) -> None:
        times = {"start": self._sentence_start, "end": self._seconds}
        self._sentences.append({"text": spoken.text, "status": spoken.status, **times})
        self._stats, self._sentence_start = self._stats + spoken.stats, self._seconds
        if spoken.error:
            self.add_error(f"{spoken.text!r}: {spoken.error}")

    def _json_ending(self, error: dict[str, str]) -> str:
        fields = {"duration": self._seconds, "sentences": self._sentences, "stats": asdict(self._stats)}
        return json_line(fields | error)


def _open_text(text: str) -> str | Iterator[str]:
    """What to say. It is checked now, unless it comes from a pipe, whose writer may wait for the model."""
    if text == STDIO and files.is_stream(text):
        return _read_standard_input()
    rest = _read_standard_input() if text == STDIO else iter([text])
    if (first := next(filter(str.strip, rest), None)) is None:
        raise InputError("there is no text to speak")
    check_input(first)
    return itertools.chain([first], rest) if text == STDIO else text


def _read_standard_input() -> Iterator[str]:
    source = files.standard_input()
    try:
        yield from codecs.iterdecode(iter(lambda: source.read(1 << 16), b""), "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError("standard input is not UTF-8 text") from error
