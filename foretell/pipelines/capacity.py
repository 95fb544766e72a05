"""How many live streams a `Transcriber` can carry on this machine, with every one keeping its delay.

The model's busy time cannot tell, because partials thin out under load and fill whatever time is left.
So one utterance is timed at the start, which is all there is to go by when a crowd arrives at once.
The delays of real results then correct that figure.
"""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from foretell.api.errors import UnavailableError
from foretell.api.events import Final, Partial
from foretell.api.options import SAMPLE_RATE, TranscribeOptions
from foretell.decoding.jobs import Job
from foretell.media.source import open_audio
from foretell.pipelines.transcriber import Transcriber

_SPEECH = Path(__file__).with_name("speech.ogg")  # the start of examples/sample.ogg, without its pauses

_PARTIAL_SHARE = 2 / 3  # of the delay, for the usual gap between partials, since the worst is longer
_PAUSE_SECONDS = 0.7  # of a final's delay go into finding that the utterance has ended
# Both were fitted to crowds of real speech.
_MAX_LOAD = 0.85  # the share of the model's time that is given out
_TOGETHER = 0.45  # in a crowd, one final in twenty waits for those of this share of the streams
_TIMINGS, _TIMING_SECONDS = 3, 2.0
_WINDOW = {Partial: 60, Final: 20}  # the latest results that a review looks at
_REVIEW_SECONDS, _RETRIES = 5.0, 3


@dataclass(frozen=True)
class StreamCost:
    """Seconds, for one utterance."""

    speech: float
    partials: float
    """All of them, at the slowest pace that is allowed."""
    final: float
    disturbed: bool = False
    """Other programs took the processor meanwhile, so the times are estimates."""

    def streams(self, delay: float) -> float:
        """All the work must fit into the time, and utterances that end together must all be in time."""
        by_load = _MAX_LOAD * self.speech / (self.partials + self.final)
        return max(min(by_load, (delay - _PAUSE_SECONDS) / (_TOGETHER * self.final)), 1)


def measure_cost(transcriber: Transcriber, options: TranscribeOptions, delay: float) -> StreamCost:
    """The middle one of a few timings. A slow model gets only one."""
    deadline, costs = time.monotonic() + _TIMING_SECONDS, list[StreamCost]()
    while len(costs) < _TIMINGS and time.monotonic() < deadline:
        costs.append(_time_utterance(transcriber, options, delay))
    return sorted(costs, key=lambda cost: cost.streams(delay))[len(costs) // 2]


def _time_utterance(transcriber: Transcriber, options: TranscribeOptions, delay: float) -> StreamCost:
    """Stream the utterance as fast as the model takes it, a partial's worth at a time."""

    def read_clock() -> Job[tuple[float, float]]:
        yield None
        return time.perf_counter(), time.thread_time()

    def when_idle() -> tuple[float, float]:
        return transcriber._engine.submit(read_clock(), slack=math.inf).result()

    def chunks() -> Iterator[bytes]:
        for start in range(0, len(samples), step):
            yield samples[start : start + step].tobytes()
            marks.append(when_idle())

    with open_audio(_SPEECH) as audio:
        samples = np.frombuffer(b"".join(audio.chunks), "<f4")
    step, marks = round(_PARTIAL_SHARE * delay * SAMPLE_RATE), [when_idle()]
    events = [*transcriber.stream(chunks(), audio.format, options)]
    (began, cpu_began), (spoken, _), (ended, cpu_ended) = marks[0], marks[-1], when_idle()
    worked = sum(event.stats.seconds for event in events if isinstance(event, Final))
    scale = min(1.2 * (cpu_ended - cpu_began) / max(worked, 1e-9), 1)
    return StreamCost(
        len(samples) / SAMPLE_RATE, scale * (spoken - began), scale * (ended - spoken), scale < 1
    )


class Capacity:
    def __init__(self, cost: StreamCost, delay: float) -> None:
        """`delay` is the target for a final, from the end of its speech, and for a gap between partials."""
        self._cost, self._delay, self._streams = cost, delay, cost.streams(delay)
        self._pressures = {kind: deque[tuple[float, int]](maxlen=size) for kind, size in _WINDOW.items()}
        """Each result's wait, as a share of what is allowed, and how many were speaking."""
        self._brake, self._reviewed, self._lock = math.inf, -math.inf, threading.Lock()

    @classmethod
    def measure(cls, transcriber: Transcriber, options: TranscribeOptions, delay: float) -> "Capacity":
        """Applications that start together disturb each other's timing, which is then repeated."""

        def repeat() -> None:
            with contextlib.suppress(UnavailableError):  # The model has been closed.
                for _ in range(_RETRIES):
                    time.sleep(_REVIEW_SECONDS)
                    if (
                        capacity._is_quiet()
                        and not (cost := measure_cost(transcriber, options, delay)).disturbed
                    ):
                        capacity._cost, capacity._streams = cost, cost.streams(delay)
                        return

        capacity = cls(measure_cost(transcriber, options, delay), delay)
        if capacity._cost.disturbed:
            threading.Thread(target=repeat, daemon=True).start()
        return capacity

    @property
    def streams(self) -> int:
        return int(self._streams if self._is_quiet() else min(self._streams, self._brake))

    def observe(self, event: Partial | Final, endpoint_seconds: float, speaking: int) -> None:
        """Take a result of a stream that is sent at speaking pace, while so many are speaking."""
        alone = self._cost.final * (event.end - event.start) / self._cost.speech
        if isinstance(event, Final):
            silence = event.end - event.segments[-1].end if event.segments else 0.0  # `lag` leaves it out
            wait, allowed = silence + event.lag - endpoint_seconds, self._delay - _PAUSE_SECONDS
        else:
            wait, allowed = event.lag, self._delay
        with self._lock:
            if self._is_quiet():
                self._forget()
            self._pressures[type(event)].append((wait / max(allowed, 1.5 * alone), speaking))
            if time.monotonic() > self._reviewed + _REVIEW_SECONDS:
                self._review(speaking)

    def _review(self, speaking: int) -> None:
        """Late results hold admissions at their load. Those of a full replica also move the figure itself."""
        pressures = self._pressures.values()
        pressure = max(np.quantile([p for p, _ in each], 0.9, method="lower") for each in pressures if each)
        late_at = [count for each in pressures for p, count in each if p > 1]
        self._reviewed = time.monotonic()
        self._brake = max(median(late_at), self._streams / 2, 1) if pressure > 1 else math.inf
        if speaking >= int(self._streams) and all(len(each) == each.maxlen for each in pressures):
            if pressure > 1:
                self._streams = max(0.9 * self._streams, 1)
            elif pressure < 0.6:
                self._streams = max(1.1 * self._streams, self._streams + 1)
            self._forget()

    def _forget(self) -> None:
        for each in self._pressures.values():
            each.clear()

    def _is_quiet(self) -> bool:
        return time.monotonic() > self._reviewed + 2 * _REVIEW_SECONDS
