"""One audio channel of a speech stream: utterances in, partials and finals out."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from foretell.api.events import Event, Final, Partial, Segment, Stats, Word, join_segments
from foretell.api.options import SAMPLE_RATE
from foretell.asr.final import recognize
from foretell.asr.partial import Hypothesis, is_spaced, revise
from foretell.asr.segmenter import Policy, Segmenter, Utterance
from foretell.asr.whisper import Request, Whisper
from foretell.asr.words import describe
from foretell.decoding.engine import Engine, Job, Meter
from foretell.pipelines.outbox import Outbox

_PARTIAL_SAMPLES = int(0.28 * SAMPLE_RATE)  # the least new audio between two partials

# Seconds that each step of a job may wait. Finals go first, so partials thin out when compute is short.
_LIVE_FINAL_SLACK, _PARTIAL_SLACK, _FILE_SLACK = 0.0, 0.25, 0.5


@dataclass
class _Caption:
    """What is known of the open utterance."""

    hypothesis: Hypothesis
    meter: Meter = field(default_factory=Meter)
    heard: int = 0
    """The sample at which the last partial's audio ended."""
    running: Future[None] | None = None
    shown: bool = False


class Channel:
    """`push` and `flush` run on the stream's reader thread, and the jobs on the engine's."""

    def __init__(
        self,
        engine: Engine,
        whisper: Whisper,
        request: Request,
        outbox: Outbox[Event],
        *,
        number: int,
        live: bool,
        start: int,
    ) -> None:
        self._engine, self._whisper, self._request, self._outbox = engine, whisper, request, outbox
        self._number, self._live = number, live
        options = request.options
        policy = Policy.live(options.endpoint_seconds) if live else Policy.file(options.window == "fit")
        self._segmenter = Segmenter(policy, start)
        self._language = request.languages[0]
        self._caption = _Caption(Hypothesis(self._language))
        self._lock = threading.Lock()
        self.stats = Stats()
        """Of the finals that are done."""

    @property
    def position(self) -> int:
        return self._segmenter.position

    def push(self, samples: np.ndarray) -> None:
        for utterance in self._segmenter.push(samples):
            self._finalize(utterance)

    def flush(self) -> None:
        for utterance in self._segmenter.flush():
            self._finalize(utterance)

    def refresh(self) -> None:
        """Start a partial if there is new speech and this stream has no other work under way."""
        caption = self._caption
        if caption.running is not None:
            if not caption.running.done():
                return
            caption.running.result()  # a failed partial fails the stream
        if self.position - caption.heard < _PARTIAL_SAMPLES or not self._outbox.idle:
            return
        if (utterance := self._segmenter.current()) is not None:
            if not caption.heard:
                caption.hypothesis = Hypothesis(self._language)
            caption.heard = self.position
            caption.running = self._engine.submit(
                self._partial(utterance, caption), caption.meter, _PARTIAL_SLACK
            )
            self._outbox.watch(caption.running)

    def _partial(self, utterance: Utterance, caption: _Caption) -> Job[None]:
        caption.hypothesis = hypothesis = yield from revise(
            self._whisper, utterance, self._request, caption.meter, caption.hypothesis
        )
        decode = self._whisper.vocabulary.decode
        text, settled = (
            decode(hypothesis.tokens).strip(),
            decode(hypothesis.tokens[: hypothesis.settled]).strip(),
        )
        with self._lock:
            if caption is self._caption and (text or caption.shown):
                caption.shown = True
                partial = Partial(
                    settled=settled,
                    tentative=text[len(settled) :],
                    start=utterance.start / SAMPLE_RATE,
                    end=utterance.end / SAMPLE_RATE,
                    channel=self._number,
                )
                self._outbox.post(self._number, partial)

    def _finalize(self, utterance: Utterance) -> None:
        with self._lock:
            caption, self._caption = self._caption, _Caption(Hypothesis(self._language))
            self._outbox.retract(self._number)
        if caption.running is not None:
            caption.running.cancel()
        self._outbox.wait_for_room()
        slack = _LIVE_FINAL_SLACK if self._live else _FILE_SLACK
        job = self._final(utterance, caption)
        self._outbox.put_future(self._engine.submit(job, caption.meter, slack))

    def _final(self, utterance: Utterance, caption: _Caption) -> Job[Event | None]:
        whisper, request = self._whisper, self._request
        readings = yield from recognize(whisper, utterance, request, caption.meter, caption.hypothesis.tokens)
        words: list[Word] = []
        segments: list[Segment] = []
        for reading in readings:
            described = describe(
                reading, whisper.vocabulary, is_spaced(reading.language, request), self._number
            )
            words += described[0]
            segments += described[1]
        yield None  # the meter now holds all of this job's time

        stats = caption.meter.stats()
        self.stats += stats
        if segments:
            self._language = segments[0].language
        elif not caption.shown:
            return None
        logprobs = [logprob for reading in readings for logprob in reading.logprobs]
        return Final(
            text=join_segments(segments),
            language=self._language,
            start=utterance.start / SAMPLE_RATE,
            end=utterance.end / SAMPLE_RATE,
            confidence=round(float(np.exp(np.mean(logprobs))), 4) if segments else 0.0,
            segments=tuple(segments),
            words=tuple(words) if request.options.words else (),
            stats=stats,
            channel=self._number,
        )
