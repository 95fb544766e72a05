"""One audio channel of a speech stream: utterances in, partials and finals out."""

import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from foretell.api.events import CONTEXT_FINALS, Event, Final, Partial, Stats, join_segments
from foretell.api.options import SAMPLE_RATE
from foretell.asr.context import Context
from foretell.asr.recognizer import Listener, Session
from foretell.asr.segmenter import Segmenter, Utterance
from foretell.decoding.engine import Engine, Job, Meter
from foretell.pipelines.outbox import Outbox

_LOOK_AHEAD = 20 * SAMPLE_RATE  # the longest pause across which a file's utterance sees the next one

# Seconds that each step of a job may wait. Finals go first, so partials thin out when compute is short.
_LIVE_FINAL_SLACK, _PARTIAL_SLACK, _FILE_SLACK = 0.0, 0.25, 0.5


@dataclass
class _Caption:
    """What is known of the open utterance."""

    meter: Meter = field(default_factory=Meter)
    listener: Listener | None = None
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
        earlier: Iterable[Final],
    ) -> None:
        self._engine, self._session, self._outbox = engine, session, outbox
        self._number, self._live, self._words = number, live, words
        self._segmenter = Segmenter(session.policy, start)
        self._caption = _Caption()
        self._finals = deque((f for f in earlier if f.channel == number and f.text), CONTEXT_FINALS)
        """The latest that have text. Only the engine's thread uses them."""
        self._last_job: Future[Final | None] | None = None
        self._held: Utterance | None = None
        """A file's utterance waits here for the next one, which can help to tell its language."""
        self._lock = threading.Lock()
        self.stats = Stats()
        """Of the finals that are done."""

    @property
    def position(self) -> int:
        return self._segmenter.position

    @property
    def anchor(self) -> int:
        return self._segmenter.anchor if self._held is None else self._held.start

    def push(self, samples: np.ndarray) -> None:
        for utterance in self._segmenter.push(samples):
            self._take(utterance)
        if self._held is not None and self._segmenter.anchor > self._held.end + _LOOK_AHEAD:
            self._release()

    def flush(self, *, interrupted: bool) -> None:
        for utterance in self._segmenter.flush():
            self._take(utterance, interrupted)
        self._release()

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
            caption.listener = self._session.listen(self._finals, caption.meter)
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

    def _take(self, utterance: Utterance, interrupted: bool = False) -> None:
        self._release(utterance)
        self._caption.interrupted = interrupted
        if self._live:
            self._finalize(utterance, None)
        else:
            self._held = utterance

    def _release(self, following: Utterance | None = None) -> None:
        held, self._held = self._held, None
        if held is not None:
            near = following is not None and following.start <= held.end + _LOOK_AHEAD
            self._finalize(held, following if near else None)

    def _finalize(self, utterance: Utterance, following: Utterance | None) -> None:
        with self._lock:
            caption, self._caption = self._caption, _Caption()
            self._outbox.retract(self._number)
        if caption.running is not None:
            caption.running.cancel()
        self._outbox.wait_for_room()
        slack = _LIVE_FINAL_SLACK if self._live else _FILE_SLACK
        job = self._final(utterance, caption, Context(self._finals, self._last_job, following))
        self._last_job = self._engine.submit(job, caption.meter, slack)
        self._outbox.put_future(cast(Future[Event | None], self._last_job))

    def _final(self, utterance: Utterance, caption: _Caption, context: Context) -> Job[Final | None]:
        recognized = yield from self._listener(caption).finish(utterance, context)
        yield from context.wait_for_finals()  # so that `_finals` stays in order
        yield None  # the meter now holds all of this job's time

        stats = caption.meter.stats()
        self.stats += stats
        if not recognized.segments and not caption.shown:
            return None
        labelled = recognized.segments[:1] or list(self._finals)[-1:]
        final = Final(
            text=join_segments(recognized.segments),
            language=labelled[0].language if labelled else self._session.language,
            start=utterance.start / SAMPLE_RATE,
            end=utterance.end / SAMPLE_RATE,
            confidence=round(recognized.confidence, 4),
            segments=tuple(replace(segment, channel=self._number) for segment in recognized.segments),
            words=tuple(replace(word, channel=self._number) for word in recognized.words if self._words),
            stats=stats,
            channel=self._number,
            interrupted=caption.interrupted,
        )
        if final.text:
            self._finals.append(final)
        return final
