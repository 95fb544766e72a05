"""One audio channel of a speech stream: samples in, partials and finals out.

The segmenter finds where each utterance starts and ends. While one is being spoken, a partial job transcribes
its audio so far, again and again. When it ends, one final job transcribes all of it. On a live stream that
work starts early, as a pause begins, and is dropped if the speaker goes on. With a semantic endpoint, the
words of that early final decide how long the pause must be.
"""

import math
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np

from foretell.api.events import CONTEXT_FINALS, Event, Final, Partial, SpeechStarted, Stats, join_segments
from foretell.api.modalities import public_name
from foretell.api.options import SAMPLE_RATE, TranscribeOptions
from foretell.asr.recognizer import RecognitionResult, RecognitionSession, UtteranceContext, UtteranceDecoder
from foretell.asr.segmenter import Segmenter, Utterance
from foretell.asr.turns import sounds_unfinished, speech_start
from foretell.decoding.engine import Engine
from foretell.decoding.jobs import AwaitJobs, Job, Meter, Prioritize
from foretell.pipelines.pacer import Pacer
from foretell.pipelines.stream import EventQueue

_MAX_LOOKAHEAD = 20 * SAMPLE_RATE  # the longest pause across which a file's utterance sees the next one

_RETRY_INTERVAL = 0.09  # the most seconds of audio between a partial that gave nothing and the next
_PARTIAL_WAIT = 0.7  # seconds from one partial until the next is due; an utterance's first is due at once

# Seconds that each step of a job may wait. Finals go first, so partials thin out when compute is short.
_LIVE_FINAL_SLACK, _FILE_SLACK = 0.0, 0.5
_EARLY_FINAL_SLACK = 0.1  # it may be dropped, so it goes ahead only of partials that are not yet due
_FINAL_WAIT = 0.4  # live finals share the model for so many seconds, and after that the oldest goes first

T = TypeVar("T")


def _result_of(job: Future[T]) -> Job[T]:
    """Wait for another job, which becomes as urgent as this one."""
    yield AwaitJobs([job])
    return job.result()


class _EarlyFinal(NamedTuple):
    """The final text of an utterance that has not ended yet."""

    end: int
    """The sample at which it will end, if the pause lasts."""
    job: Future[RecognitionResult]


@dataclass
class _UtteranceState:
    """What the jobs of one utterance share."""

    meter: Meter = field(default_factory=Meter)
    decoder: UtteranceDecoder | None = None
    partial_end: int = 0
    """The sample at which the last partial's audio ended."""
    transcribed_end: int = 0
    """The same, for the last one that gave a hypothesis. A blockwise model gives none between its blocks."""
    partial_job: Future[None] | None = None
    partial_time: float = 0.0
    """When the last partial was done, on `time.monotonic()`."""
    latest: Utterance | None = None
    """The utterance so far. It is kept up to date while a partial waits for its turn."""
    has_partials: bool = False
    """If so, it needs a final even when it proves to be noise, to withdraw them."""
    announced: bool = False
    """Whether its `SpeechStarted` has been sent. If so, it needs a final too."""
    interrupted: bool = False
    early_final: _EarlyFinal | None = None

    def drop_early_final(self, end: int | None) -> None:
        """Cancel the early final, unless it is for the utterance that ends at this sample."""
        if self.early_final is not None and self.early_final.end != end:
            self.early_final.job.cancel()
            self.early_final = None


class ChannelTranscriber:
    """The public methods run on the stream's thread, and the two jobs on the model's."""

    def __init__(
        self,
        engine: Engine,
        pacer: Pacer,
        session: RecognitionSession,
        events: EventQueue[Event],
        index: int,
        *,
        model: str,
        live: bool,
        options: TranscribeOptions,
        start: int,
        earlier: Iterable[Final],
    ) -> None:
        self._engine, self._pacer, self._session, self._events = engine, pacer, session, events
        self._index, self._model, self._live, self._options = index, model, live, options
        self._announces = live and options.speech_events
        self._segmenter = Segmenter(session.segmenter_config, start)
        if live and options.semantic_endpoint:
            config = session.segmenter_config.for_turns()
            self._segmenter = Segmenter(config, start, least_pause=self._least_pause)
        self._state = _UtteranceState()
        self._finals = deque((f for f in earlier if f.channel == index and f.text), CONTEXT_FINALS)
        """The latest finals that have text: the next utterance's context. Only the jobs use them."""
        self._last_final_job: Future[Final | None] | None = None
        self._held: Utterance | None = None
        """A file's utterance waits here for the next one, which can help to tell its language."""
        self.stats = Stats()
        """The sum over the finals that are done."""

    @property
    def position(self) -> int:
        return self._segmenter.position

    @property
    def finalized_position(self) -> int:
        """The sample before which every utterance has been given its final job."""
        return self._segmenter.resume_point if self._held is None else self._held.start

    def push(self, samples: np.ndarray) -> None:
        for utterance in self._segmenter.iter_push(samples):
            self._end_utterance(utterance)
        if self._held is not None and self._segmenter.resume_point > self._held.end + _MAX_LOOKAHEAD:
            self._submit_held()
        if self._live:
            self._update_early_final()
        if self._announces and not self._state.announced and (current := self._segmenter.current()):
            self._announce(current, speech_start(current))

    def flush(self, *, interrupted: bool) -> None:
        """End the current utterance here, without waiting for a pause."""
        for utterance in self._segmenter.flush():
            self._end_utterance(utterance, interrupted)
        self._submit_held()

    def update_partial(self) -> None:
        """Start a partial if there is new speech and this stream has no other work under way."""
        state = self._state
        if state.partial_job is not None:
            if not state.partial_job.done():
                state.latest = self._segmenter.current() or state.latest
                return
            state.partial_job.result()  # a failed partial fails the stream
        new_seconds = (self.position - state.partial_end) / SAMPLE_RATE
        has_new_speech = self._segmenter.speech_end > state.transcribed_end or not state.has_partials
        interval = self._session.partial_interval
        if state.transcribed_end < state.partial_end:
            interval = min(interval, _RETRY_INTERVAL)
        if new_seconds < interval or not has_new_speech or not self._events.idle:
            return
        if (utterance := self._segmenter.current()) is not None:
            state.latest = utterance
            due = state.partial_time + _PARTIAL_WAIT if state.has_partials else time.monotonic()
            job = self._pacer.run(self._transcribe_partial(state), state.meter, due)
            # Its first steps only join the pacer's queue, which must not wait for a round that is overdue.
            state.partial_job = self._engine.submit(job, state.meter, slack=-math.inf)
            self._events.cancel_on_close(state.partial_job)

    def _update_early_final(self) -> None:
        utterance = self._segmenter.pending()
        self._state.drop_early_final(utterance.end if utterance else None)
        if utterance is not None and self._events.idle:
            self._early_final(utterance)

    def _early_final(self, utterance: Utterance) -> Future[RecognitionResult]:
        state = self._state
        state.drop_early_final(utterance.end)
        if state.early_final is None:
            job = self._recognize(utterance, state, UtteranceContext(self._finals, self._last_final_job))
            state.early_final = _EarlyFinal(
                utterance.end, self._engine.submit(job, state.meter, _EARLY_FINAL_SLACK)
            )
            self._events.cancel_on_close(state.early_final.job)
        return state.early_final.job

    def _least_pause(self, utterance: Utterance) -> float:
        """No more audio is read until the text is there, so the cut does not depend on pace or load."""
        self._announce(utterance, speech_start(utterance))
        job = self._engine.submit(_result_of(self._early_final(utterance)), Meter(), _LIVE_FINAL_SLACK)
        self._events.cancel_on_close(job)
        self._events.wait_for(job.done)
        unfinished = sounds_unfinished(job.result(), translated=self._options.task == "translate")
        return self._options.max_endpoint_seconds if unfinished else 0.0

    def _announce(self, utterance: Utterance, time: float | None) -> None:
        """Send the open utterance's `SpeechStarted`, if it has been known to be speech since `time`."""
        with self._events.lock():
            if self._announces and time is not None and not self._state.announced:
                self._state.announced = True
                start = utterance.start / SAMPLE_RATE
                self._events.put(SpeechStarted(start=start, end=time, channel=self._index))

    def _announce_text(self, final_job: Future[Final | None]) -> Job[SpeechStarted | None]:
        """For speech that is so faint that only its final tells it from noise."""
        final = yield from _result_of(final_job)
        return SpeechStarted(start=final.start, end=final.end, channel=self._index) if final else None

    def _decoder(self, state: _UtteranceState) -> UtteranceDecoder:
        if state.decoder is None:
            state.decoder = self._session.start_utterance(self._finals, state.meter)
        return state.decoder

    def _transcribe_partial(self, state: _UtteranceState) -> Job[None]:
        utterance = state.latest
        assert utterance is not None
        state.partial_end = utterance.end
        hypothesis = yield from self._decoder(state).partial(utterance)
        state.partial_time = time.monotonic()
        if hypothesis is None:
            return
        (settled, tentative), state.transcribed_end = hypothesis, utterance.end
        with self._events.lock():
            if self._announces and not (state.announced or settled):
                return  # A sneeze can give a tentative word, and must not stop an agent.
            if state is self._state and (settled or tentative or state.has_partials):
                state.has_partials = True
                self._announce(utterance, utterance.end / SAMPLE_RATE)
                partial = Partial(
                    settled=settled,
                    tentative=tentative,
                    start=utterance.start / SAMPLE_RATE,
                    end=utterance.end / SAMPLE_RATE,
                    channel=self._index,
                )
                self._events.set_partial(self._index, partial)

    def _end_utterance(self, utterance: Utterance, interrupted: bool = False) -> None:
        self._submit_held(utterance)
        self._state.interrupted = interrupted
        if self._live:
            self._announce(utterance, speech_start(utterance))
            self._submit_final(utterance, None)
        else:
            self._held = utterance

    def _submit_held(self, next_utterance: Utterance | None = None) -> None:
        held, self._held = self._held, None
        if held is not None:
            near = next_utterance is not None and next_utterance.start <= held.end + _MAX_LOOKAHEAD
            self._submit_final(held, next_utterance if near else None)

    def _submit_final(self, utterance: Utterance, next_utterance: Utterance | None) -> None:
        """Stop the utterance's partials, and queue the job for its final."""
        with self._events.lock():
            state, self._state = self._state, _UtteranceState()
            self._events.set_partial(self._index, None)
        if state.partial_job is not None:
            state.partial_job.cancel()
        state.drop_early_final(utterance.end)
        self._events.wait_for_room()
        slack = _LIVE_FINAL_SLACK if self._live else _FILE_SLACK
        job = self._transcribe_final(
            utterance, state, UtteranceContext(self._finals, self._last_final_job, next_utterance)
        )
        self._last_final_job = self._engine.submit(job, state.meter, slack, background=not self._live)
        if self._announces and not state.announced:
            self._events.put_future(
                self._engine.submit(self._announce_text(self._last_final_job), Meter(), slack)
            )
        self._events.put_future(self._last_final_job)

    def _recognize(
        self, utterance: Utterance, state: _UtteranceState, context: UtteranceContext
    ) -> Job[RecognitionResult]:
        state.meter.lossy.clear()  # of what acted on a dropped early final
        return (yield from self._decoder(state).final(utterance, context))

    def _transcribe_final(
        self, utterance: Utterance, state: _UtteranceState, context: UtteranceContext
    ) -> Job[Final | None]:
        if self._live:
            yield Prioritize(_LIVE_FINAL_SLACK, time.monotonic() + _FINAL_WAIT)
        if state.early_final is None:
            recognized = yield from self._recognize(utterance, state, context)
        else:
            recognized = yield from _result_of(state.early_final.job)
        yield from context.wait_for_finals()  # so that `_finals` stays in order
        yield None  # the meter now holds all of this job's time

        stats = state.meter.stats()
        self.stats += stats
        if not recognized.segments and not (state.has_partials or state.announced):
            return None
        language_source = recognized.segments[:1] or list(self._finals)[-1:]
        model, no_speech_prob = public_name(recognized.model or self._model), recognized.no_speech_prob
        if no_speech_prob is None:
            no_speech_prob = 1 - float(utterance.speech_probs[utterance.voiced].mean())
        segments = (
            replace(segment, channel=self._index, model=model, no_speech_prob=round(no_speech_prob, 4))
            for segment in recognized.segments
        )
        final = Final(
            text=join_segments(recognized.segments),
            language=language_source[0].language if language_source else self._session.default_language,
            start=utterance.start / SAMPLE_RATE,
            end=utterance.end / SAMPLE_RATE,
            confidence=round(recognized.confidence, 4),
            segments=tuple(segments),
            words=tuple(replace(w, channel=self._index) for w in recognized.words if self._options.words),
            stats=stats,
            channel=self._index,
            interrupted=state.interrupted,
            model=model,
        )
        if final.text:
            self._finals.append(final)
        return final
