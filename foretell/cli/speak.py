"""`foretell speak`."""

import codecs
import itertools
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import foretell
from foretell.api import interrupt
from foretell.api.errors import ForetellError, InputError, OptionError
from foretell.api.events import Stats
from foretell.api.options import ModelOptions
from foretell.api.speak import Audio, SpeakEvent, SpeakOptions, Spoken, check_input
from foretell.cli import batch, files, terminal
from foretell.cli.output import json_line
from foretell.media.writers import AudioWriter


def run(text: str, output: str, options: SpeakOptions, model: ModelOptions | str, *, as_json: bool) -> int:
    """Speak in this process, or at a server's address. Return the exit status."""
    writer = None if output == batch.STDIN else AudioWriter(Path(output))
    inputs = [*([text] if text == batch.STDIN else []), *files.model_files(model)]
    files.protect_inputs(inputs, None if writer is None else writer.file.path)
    report, sink = _Report(as_json=as_json), writer or _Raw()
    with interrupt.finishing(lambda: report.end(interrupt.MESSAGE)), files.saving(writer):
        try:
            pieces = _text(text)
        except InputError as error:
            report.fail(str(error))
        else:
            with (
                batch.open_engine(model, lambda options: foretell.Speaker(options)) as engine,
                closing(engine.speak(pieces, options)) as events,
            ):
                _speak(events, sink, report)
        with interrupt.deferred():
            sink.close()
            report.end()
            if writer is not None and not report.errors:
                writer.file.commit()
    return 1 if report.errors else 0


def _text(text: str) -> str | Iterator[str]:
    """What to say. It is checked now, unless it comes from a pipe, whose writer may wait for the model."""
    if text == batch.STDIN and batch.is_stream(text):
        return _typed()
    rest = _typed() if text == batch.STDIN else iter([text])
    if (first := next(filter(str.strip, rest), None)) is None:
        raise InputError("there is no text to speak")
    check_input(first)
    return itertools.chain([first], rest) if text == batch.STDIN else text


def _typed() -> Iterator[str]:
    decoder, source = codecs.getincrementaldecoder("utf-8-sig")(), batch.standard_input()
    try:
        while data := source.read(1 << 16):
            yield decoder.decode(data)
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        raise InputError("standard input is not UTF-8 text") from error


class _Raw:
    """Standard output. Raw sound does not state its format, so standard error does."""

    _announced = False

    def add(self, pcm: bytes, sample_rate: int) -> None:
        if not self._announced:
            terminal.say(f"Writing raw PCM: s16le, mono, {sample_rate} Hz")
            self._announced = True
        with interrupt.deferred():  # A sample is never cut in two.
            sys.stdout.buffer.write(pcm)
            sys.stdout.buffer.flush()

    def close(self) -> None:
        """Everything has been flushed already."""


class _Report:
    """What has been said so far. Errors go to standard error at once, and the JSON is printed once."""

    def __init__(self, *, as_json: bool) -> None:
        self.errors: list[str] = []
        self._sentences: list[dict[str, object]] = []
        self._stats, self._start, self._samples, self._rate = Stats(), 0, 0, 1
        self._unprinted = as_json

    def add(self, event: SpeakEvent) -> None:
        if isinstance(event, Audio):
            self._samples, self._rate = self._samples + len(event.pcm) // 2, event.sample_rate
        elif isinstance(event, Spoken):
            times = {"start": round(self._start / self._rate, 3), "end": self._duration}
            self._sentences.append({"text": event.text, "status": event.status, **times})
            self._stats, self._start = self._stats + event.stats, self._samples
            if event.error:
                self.fail(f"{event.text!r}: {event.error}")

    def fail(self, message: str) -> None:
        self.errors.append(message)
        terminal.error(terminal.plain(message))

    def end(self, error: str = "") -> None:
        if self._unprinted:
            self._unprinted = False
            fields = {"duration": self._duration, "sentences": self._sentences, "stats": asdict(self._stats)}
            error = error or next(iter(self.errors), "")
            batch.write(json_line({**fields, **({"error": error} if error else {})}))

    @property
    def _duration(self) -> float:
        return round(self._samples / self._rate, 3)


def _speak(events: Iterable[SpeakEvent], sink: AudioWriter | _Raw, report: _Report) -> None:
    """A sentence that fails is reported, and the others are still said."""
    try:
        for event in events:
            with interrupt.deferred():
                if isinstance(event, Audio):
                    sink.add(event.pcm, event.sample_rate)
                report.add(event)
    except OptionError:
        raise
    except ForetellError as error:
        report.fail(str(error))
