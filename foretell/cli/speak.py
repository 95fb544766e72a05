"""`foretell speak`."""

import codecs
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import asdict
from pathlib import Path

import foretell
from foretell.api.errors import ForetellError, InputError, OptionError
from foretell.api.events import Stats
from foretell.api.options import ModelOptions
from foretell.api.speak import Audio, SpeakEvent, SpeakOptions, Spoken
from foretell.cli import batch, terminal
from foretell.cli.output import json_line
from foretell.media.recording import Recording


def run(text: str, output: str, options: SpeakOptions, model: ModelOptions | str, *, as_json: bool) -> int:
    """Speak in this process, or at a server's address. Return the exit status."""
    with (
        nullcontext() if output == batch.STDIN else closing(Recording(Path(output))) as recording,
        batch.open_engine(model, lambda options: foretell.Speaker(options)) as engine,
        closing(engine.speak(_typed() if text == batch.STDIN else text, options)) as events,
    ):
        write = _Raw().add if recording is None else recording.add
        return batch.exit_status(_report(events, write, as_json=as_json))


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
        sys.stdout.buffer.write(pcm)
        sys.stdout.buffer.flush()


def _report(
    events: Iterable[SpeakEvent], write: Callable[[bytes, int], None], *, as_json: bool
) -> Iterator[bool]:
    """A sentence that fails is reported, and the others are still said."""
    sentences, errors, stats, samples, rate = [], [], Stats(), 0, 1
    try:
        start = 0
        for event in events:
            if isinstance(event, Audio):
                write(event.pcm, event.sample_rate)
                samples, rate = samples + len(event.pcm) // 2, event.sample_rate
            elif isinstance(event, Spoken):
                times = {"start": round(start / rate, 3), "end": round(samples / rate, 3)}
                sentences.append({"text": event.text, "status": event.status, **times})
                stats, start = stats + event.stats, samples
                if event.error:
                    errors.append(f"{event.text!r}: {event.error}")
                    terminal.error(terminal.plain(errors[-1]))
    except OptionError:
        raise
    except ForetellError as error:
        errors.append(str(error))
        terminal.error(terminal.plain(errors[-1]))
    if as_json:
        fields = {"duration": round(samples / rate, 3), "sentences": sentences, "stats": asdict(stats)}
        batch.write(json_line({**fields, **({"error": errors[0]} if errors else {})}))
    yield not errors
