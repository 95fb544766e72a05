"""One speech stream's life: a thread reads and cuts the audio, and the caller iterates over the events."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

import numpy as np

from foretell.api.errors import InputError, UnavailableError
from foretell.api.events import Done, Event, Final, Flush, Flushed, Partial, Progress, Stats
from foretell.api.options import SAMPLE_RATE
from foretell.pipelines.channel import Channel
from foretell.pipelines.lag import Lag
from foretell.pipelines.outbox import ClosedError, Outbox, Stream

_IN_FLIGHT = 4  # utterances being decoded or waiting to be read; with it, memory does not grow with length
_PROGRESS_SAMPLES = 20 * SAMPLE_RATE

_Audio = Generator[np.ndarray | Flush, None, list[str]]
"""Decoded audio. The generator returns its warnings about the input."""


class EventStream(Stream[Event]):
    def __init__(
        self,
        audio: _Audio,
        open_channel: Callable[[Outbox[Event], int], Channel],
        live: bool,
        start: int,
    ) -> None:
        super().__init__(Outbox(_IN_FLIGHT))
        self._lag = Lag(start) if live else None
        # The reader holds no reference to this object, so dropping it closes the stream.
        reader = _Reader(self._outbox, open_channel, live, start)
        threading.Thread(
            target=reader.run, args=(audio, self._lag), name="foretell-stream", daemon=True
        ).start()

    def __next__(self) -> Event:
        return next(event for event in self.with_progress() if not isinstance(event, Progress))

    def with_progress(self) -> Iterator[Event | Progress]:
        for event in iter(super().__next__, None):
            if self._lag is not None and isinstance(event, Partial | Final):
                event = replace(event, lag=self._lag.behind(event.end))
            yield event


class _Reader:
    def __init__(
        self,
        outbox: Outbox[Any],
        open_channel: Callable[[Outbox[Event], int], Channel],
        live: bool,
        start: int,
    ) -> None:
        self._outbox, self._open_channel, self._live, self._start = outbox, open_channel, live, start
        self._channels: list[Channel] = []
        self._reported = start

    def run(self, audio: _Audio, lag: Lag | None) -> None:
        warnings: list[str] = []

        def items() -> Iterator[np.ndarray | Flush]:
            warnings.extend((yield from audio))

        began = time.thread_time()  # this thread's processor time, which leaves out its waiting
        try:
            try:
                for item in lag.watch(items()) if lag else items():
                    self._take(item)
            except (InputError, UnavailableError) as error:
                # The audio before the fault still gets its text.
                self._flush(interrupted=isinstance(error, UnavailableError))
                raise
            self._flush()
            self._outbox.drain()
            stats = sum(
                (channel.stats for channel in self._channels), Stats(seconds=time.thread_time() - began)
            )
            self._outbox.put(Done(duration=self._time(), stats=stats, warnings=tuple(warnings)))
            self._outbox.finish()
        except (ClosedError, CancelledError):
            self._outbox.finish()
        except BaseException as error:
            self._outbox.finish(error)

    def _take(self, item: np.ndarray | Flush) -> None:
        self._outbox.wait_for_room()
        if isinstance(item, Flush):
            self._flush()
            self._outbox.put(Flushed(time=self._time()))
            return
        if not self._channels:
            self._channels = [self._open_channel(self._outbox, number) for number in range(len(item))]
        for channel, samples in zip(self._channels, item, strict=True):
            channel.push(samples)
        if (
            anchor := min(channel.anchor for channel in self._channels)
        ) >= self._reported + _PROGRESS_SAMPLES:
            self._reported = anchor
            self._outbox.put(Progress(anchor / SAMPLE_RATE))
        if self._live:
            for channel in self._channels:
                channel.refresh()

    def _flush(self, *, interrupted: bool = False) -> None:
        for channel in self._channels:
            channel.flush(interrupted=interrupted)

    def _time(self) -> float:
        return (self._channels[0].position if self._channels else self._start) / SAMPLE_RATE
