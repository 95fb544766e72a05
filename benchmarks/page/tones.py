"""A speech application whose words are tones, so that every word and its time can be checked from the audio.

A word is a tone at the pitch that stands for it. The real segmenter cuts the audio into utterances, with
loudness in place of the voice detector.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from foretell.api.errors import OptionError
from foretell.api.events import Done, Event, Final, Partial, Progress, Segment, Stats, Word
from foretell.api.options import SAMPLE_RATE, AudioFormat, TranscribeOptions
from foretell.asr.segmenter import Segmenter, SegmenterConfig, Utterance
from foretell.asr.segments import split_segments
from foretell.asr.vad import FRAME
from foretell.decoding.gauge import Gauge
from foretell.media.stream import decode_stream
from foretell.services.apps import asr
from foretell.services.apps.call import Call
from foretell.services.apps.servicer import Servicer
from foretell.services.config import Application

_TEXT = """the morning train is ready to leave our station it follows a river past green fields and quiet
villages by evening all passengers can see ocean where small boats wait for tide while gulls circle over
harbour walls then lights come on along shore"""
MARKUP = "<img/src=x/onerror=alert(1)>"
VOCABULARY = (*_TEXT.split(), MARKUP)
WORD_SECONDS = 0.3

_LOWEST, _STEP = 400, 60  # Hz
_QUIET = 0.02


def pitch(word: str) -> int:
    return _LOWEST + _STEP * VOCABULARY.index(word)


def script(text: str, start: float = 0.5) -> list[tuple[str, float]]:
    """Each word, and when it starts. A full stop is a pause that ends the utterance."""
    words = []
    for word in text.split():
        words.append((word.removesuffix("."), round(start, 3)))
        start += WORD_SECONDS + (1.1 if word.endswith(".") else 0.1)
    return words


def sound(words: Sequence[tuple[str, float]]) -> bytes:
    """A script as 16-bit samples, with a second of silence after it."""
    samples = np.zeros(round((words[-1][1] + WORD_SECONDS + 1) * SAMPLE_RATE))
    times = np.arange(round(WORD_SECONDS * SAMPLE_RATE)) / SAMPLE_RATE
    for word, start in words:
        samples[round(start * SAMPLE_RATE) :][: len(times)] = np.sin(2 * np.pi * pitch(word) * times)
    return (samples * 8000).astype("<i2").tobytes()


def _loud(samples: np.ndarray) -> np.ndarray:
    return (samples.reshape(-1, FRAME).std(axis=1) > _QUIET).astype(np.float32)


def _words(utterance: Utterance) -> list[Word]:
    words = []
    edges = np.flatnonzero(np.diff(utterance.voiced, prepend=False, append=False)) * FRAME
    for first, last in edges.reshape(-1, 2).tolist():
        hertz = np.abs(np.fft.rfft(utterance.samples[first:last], 2048)).argmax() * SAMPLE_RATE / 2048
        word = VOCABULARY[round((hertz - _LOWEST) / _STEP) % len(VOCABULARY)]
        start, end = ((utterance.start + at) / SAMPLE_RATE for at in (first, last))
        words.append(Word(word=word, start=start, end=end, confidence=1))
    return words


def _final(utterance: Utterance, language: str) -> Final:
    words = _words(utterance)
    words[-1] = replace(words[-1], word=words[-1].word + ".")
    parts = [words[first:last] for first, last in split_segments(words)]
    shared = {"confidence": 1.0, "language": language}
    segments = [
        Segment(text=" ".join(w.word for w in part), start=part[0].start, end=part[-1].end, **shared)
        for part in parts
    ]
    return Final(
        text=" ".join(segment.text for segment in segments),
        start=utterance.start / SAMPLE_RATE,
        end=utterance.end / SAMPLE_RATE,
        segments=tuple(segments),
        words=tuple(words),
        stats=Stats(tokens=2 * len(words), passes=len(words)),
        **shared,
    )


class Service(asr.Service):
    languages = ("en", "fr", "de", "jw")

    def __init__(self, application: Application) -> None:
        fields = dict.fromkeys(("model", "precision", "device", "backend", "threads"), "tones")
        info = SimpleNamespace(**fields, drafter="", helpers=())
        Servicer.__init__(
            self, application, SimpleNamespace(info=info, _engine=SimpleNamespace(gauge=Gauge()))
        )
        self._live = self.admissions[0]
        self.calls: list[SimpleNamespace] = []
        """What each stream began with."""

    def kv_rows(self) -> int:
        return 0

    def stream(
        self,
        call: Call,
        chunks: Iterable[bytes],
        audio_format: AudioFormat,
        options: TranscribeOptions,
        start_sample: int = 0,
        earlier: Sequence[Final] = (),
    ) -> Iterator[Event | Progress]:
        self.calls.append(SimpleNamespace(options=options, start=start_sample / SAMPLE_RATE, earlier=earlier))
        if (language := (*options.languages, "en")[0]) not in self.languages:
            raise OptionError(f"this model has no language {language!r}")
        call.open()
        segmenter, told = Segmenter(SegmenterConfig.live(0.6), start_sample, lambda: _loud), start_sample
        for samples in decode_stream(chunks, audio_format, resumed=start_sample > 0):
            for utterance in segmenter.push(samples[0]):
                yield _final(utterance, language)
                told = utterance.end
            if segmenter.resume_point > told:
                yield Progress((told := segmenter.resume_point) / SAMPLE_RATE)
            if current := segmenter.current():
                *settled, last = (word.word for word in _words(current))
                span = {"start": current.start / SAMPLE_RATE, "end": current.end / SAMPLE_RATE}
                yield Partial(settled=" ".join(settled), tentative=" " * bool(settled) + last, **span)
        yield from (_final(utterance, language) for utterance in segmenter.flush())
        yield Done(duration=segmenter.position / SAMPLE_RATE, stats=Stats())
