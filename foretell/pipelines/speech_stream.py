"""One speech stream's life: a thread reads and cuts the audio, and the caller iterates over the events."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError

import numpy as np

from foretell.api.errors import InputError
from foretell.api.events import Done, Event, Flush, Flushed, Stats
from foretell.api.options import SAMPLE_RATE
from foretell.pipelines.channel import Channel
from foretell.pipelines.outbox import ClosedError, Outbox, Stream

_IN_FLIGHT = 4  # utterances being decoded or waiting to be read; with it, memory does not grow with length


class EventStream(Stream[Event]):
    def __init__(
        self,
        audio: Iterator[np.ndarray | Flush],
        open_channel: Callable[[Outbox[Event], int], Channel],
        live: bool,
        start: int,
    ) -> None:
        super().__init__(Outbox(_IN_FLIGHT))
        # The reader holds no reference to this object, so dropping it closes the stream.
        reader = _Reader(self._outbox, open_channel, live, start)
        threading.Thread(target=reader.run, args=(audio,), name="foretell-stream", daemon=True).start()


class _Reader:
    def __init__(
        self,
        outbox: Outbox[Event],
        open_channel: Callable[[Outbox[Event], int], Channel],
        live: bool,
        start: int,
    ) -> None:
        self._outbox, self._open_channel, self._live, self._start = outbox, open_channel, live, start
        self._channels: list[Channel] = []

    def run(self, audio: Iterator[np.ndarray | Flush]) -> None:
        began = time.thread_time()  # this thread's processor time, which leaves out its waiting
        try:
            try:
                for item in audio:
                    self._take(item)
            except InputError:
                self._flush()  # the audio before the fault still gets its text
                raise
            self._flush()
            self._outbox.drain()
            stats = sum(
                (channel.stats for channel in self._channels), Stats(seconds=time.thread_time() - began)
            )
            self._outbox.put(Done(duration=self._time(), stats=stats))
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
        if self._live:
            for channel in self._channels:
                channel.refresh()

    def _flush(self) -> None:
        for channel in self._channels:
            channel.flush()

    def _time(self) -> float:
        return (self._channels[0].position if self._channels else self._start) / SAMPLE_RATE
