"""One audio channel of a speech stream: utterances in, partials and finals out."""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from foretell.api.events import Event, Final, Partial, Stats, join_segments
from foretell.api.options import SAMPLE_RATE
from foretell.asr.recognizer import Earlier, Listener, Session
from foretell.asr.segmenter import Segmenter, Utterance
from foretell.decoding.engine import Engine, Job, Meter
from foretell.pipelines.outbox import Outbox

_EARLIER = 2  # finals that a language model reads as context

# Seconds that each step of a job may wait. Finals go first, so partials thin out when compute is short.
_LIVE_FINAL_SLACK, _PARTIAL_SLACK, _FILE_SLACK = 0.0, 0.25, 0.5


@dataclass
class _Caption:
    """What is known of the open utterance."""

    meter: Meter = field(default_factory=Meter)
    listener: Listener | None = None
    """Made as late as it can be, when the language of the utterance before is most likely known."""
    heard: int = 0
    """The sample at which the last partial's audio ended."""
    running: Future[None] | None = None
    shown: bool = False
    interrupted: bool = False


class Channel:
    """`push`, `flush` and `refresh` run on the stream's reader thread, and the jobs on the engine's."""

    def __init__(
        self,
        engine: Engine,
        session: Session,
        outbox: Outbox[Event],
        *,
        number: int,
        live: bool,
        words: bool,
        start: int,
    ) -> None:
        self._engine, self._session, self._outbox = engine, session, outbox
        self._number, self._live, self._words = number, live, words
        self._segmenter = Segmenter(session.policy, start)
        self._language = session.language
        self._caption = _Caption()
        self._earlier: deque[Future[Final | None]] = deque(maxlen=_EARLIER)
        self._lock = threading.Lock()
        self.stats = Stats()
        """Of the finals that are done."""

    @property
    def position(self) -> int:
        return self._segmenter.position

    @property
    def anchor(self) -> int:
        return self._segmenter.anchor

    def push(self, samples: np.ndarray) -> None:
        for utterance in self._segmenter.push(samples):
            self._finalize(utterance)

    def flush(self, *, interrupted: bool) -> None:
        for utterance in self._segmenter.flush():
            self._caption.interrupted = interrupted
            self._finalize(utterance)

    def refresh(self) -> None:
        """Start a partial if there is new speech and this stream has no other work under way."""
        caption = self._caption
        if caption.running is not None:
            if not caption.running.done():
                return
            caption.running.result()  # a failed partial fails the stream
        if self.position - caption.heard < self._session.pace * SAMPLE_RATE or not self._outbox.idle:
            return
        if (utterance := self._segmenter.current()) is not None:
            caption.heard = self.position
            job = self._partial(utterance, caption)
            caption.running = self._engine.submit(job, caption.meter, _PARTIAL_SLACK)
            self._outbox.watch(caption.running)

    def _listener(self, caption: _Caption) -> Listener:
        if caption.listener is None:
            caption.listener = self._session.listen(self._language, caption.meter)
        return caption.listener

    def _partial(self, utterance: Utterance, caption: _Caption) -> Job[None]:
        if (revised := (yield from self._listener(caption).revise(utterance))) is None:
            return
        settled, tentative = revised
        with self._lock:
            if caption is self._caption and (settled or tentative or caption.shown):
                caption.shown = True
                partial = Partial(
                    settled=settled,
                    tentative=tentative,
                    start=utterance.start / SAMPLE_RATE,
                    end=utterance.end / SAMPLE_RATE,
                    channel=self._number,
                )
                self._outbox.post(self._number, partial)

    def _finalize(self, utterance: Utterance) -> None:
        with self._lock:
            caption, self._caption = self._caption, _Caption()
            self._outbox.retract(self._number)
        if caption.running is not None:
            caption.running.cancel()
        self._outbox.wait_for_room()
        slack = _LIVE_FINAL_SLACK if self._live else _FILE_SLACK
        future = self._engine.submit(self._final(utterance, caption, [*self._earlier]), caption.meter, slack)
        self._earlier.append(future)
        self._outbox.put_future(cast(Future[Event | None], future))

    def _final(self, utterance: Utterance, caption: _Caption, earlier: Earlier) -> Job[Final | None]:
        recognized = yield from self._listener(caption).finish(utterance, earlier)
        yield None  # the meter now holds all of this job's time

        stats = caption.meter.stats()
        self.stats += stats
        if recognized.segments:
            self._language = recognized.segments[0].language
        elif not caption.shown:
            return None
        return Final(
            text=join_segments(recognized.segments),
            language=self._language,
            start=utterance.start / SAMPLE_RATE,
            end=utterance.end / SAMPLE_RATE,
            confidence=round(recognized.confidence, 4),
            segments=tuple(replace(segment, channel=self._number) for segment in recognized.segments),
            words=tuple(replace(word, channel=self._number) for word in recognized.words if self._words),
            stats=stats,
            channel=self._number,
            interrupted=caption.interrupted,
        )
