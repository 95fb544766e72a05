"""Speech recognition in this process.

A stream's thread decodes its bytes to 16 kHz samples and passes each audio channel to a `ChannelTranscriber`.
That cuts the samples into utterances, and has the model transcribe each into partials and a final.
"""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from foretell.api.errors import InputError, OptionError, UnavailableError
from foretell.api.events import (
    Done,
    Event,
    Final,
    Flush,
    Flushed,
    Partial,
    Progress,
    Stats,
    Transcript,
    add_seconds,
)
from foretell.api.modalities import ASR
from foretell.api.options import SAMPLE_RATE, AudioFormat, ModelOptions, TranscribeOptions
from foretell.asr.loading import LoadedRecognizer, load_recognizer
from foretell.asr.vad import FRAME, VoiceDetector
from foretell.kernels import Backend
from foretell.media.source import open_audio
from foretell.media.stream import decode_stream
from foretell.models.checkpoint import Checkpoint
from foretell.pipelines.channel import ChannelTranscriber
from foretell.pipelines.pacer import Pacer
from foretell.pipelines.pipeline import Pipeline
from foretell.pipelines.stream import EventQueue, Stream, StreamWorker

_MAX_UNREAD_EVENTS = 4  # utterances being decoded or waiting to be read, so memory does not grow with length
_PARTIALS_A_ROUND = {"cpu": 4, "cuda": 16}  # as many as the KV pool holds with room left for finals
_PROGRESS_INTERVAL = 20 * SAMPLE_RATE
_MAX_ARRIVALS = 8192  # over two minutes of the smallest chunks

_AudioItem = np.ndarray | Flush
"""Samples are [num_channels, num_samples], at 16 kHz."""


class Transcriber(Pipeline):
    """A loaded, warm speech model. Many threads may use it at once, and their streams share its batches."""

    def __init__(self, options: ModelOptions = ModelOptions()) -> None:
        super().__init__(options, ASR)
        loaded = self._load(lambda name, backend: _load(Checkpoint(name), backend, options))
        self._recognizer, self._final_model = loaded.recognizer, loaded.final_model
        self._pacer = Pacer(_PARTIALS_A_ROUND[self._backend.device.type])
        self.info = self._info(loaded.drafter, loaded.helpers)

    def transcribe(
        self,
        source: str | os.PathLike[str] | bytes | BinaryIO | np.ndarray,
        options: TranscribeOptions = TranscribeOptions(),
        audio_format: AudioFormat | None = None,
    ) -> Transcript:
        """Transcribe a whole recording: a path, a file's bytes, an open file, or samples at 16 kHz."""
        began = time.perf_counter()
        with open_audio(source, audio_format, split_channels=options.split_channels) as audio:
            open_seconds = time.perf_counter() - began
            with self.stream(audio.chunks, audio.format, options, live=False) as events:
                return add_seconds(Transcript.from_events(events, audio.warnings), open_seconds)

    def stream(
        self,
        chunks: Iterable[bytes | Flush],
        audio_format: AudioFormat = AudioFormat(),
        options: TranscribeOptions = TranscribeOptions(),
        *,
        live: bool = True,
        start_sample: int = 0,
        earlier: Sequence[Final] = (),
    ) -> "TranscriptStream":
        """Transcribe audio as it arrives. `chunks` is read on another thread, no faster than it is decoded.

        With `live` there are partials, and a pause ends an utterance at once. Without it there are only
        finals, cut for throughput. `start_sample`, at the stream's own rate, numbers the first sample sent.
        A stream that resumes another passes that one's last finals as `earlier`, to keep its language.
        """
        if start_sample < 0 or (start_sample and audio_format.encoding == "container"):
            raise OptionError("start_sample must not be negative, and needs a raw encoding")
        if not all(0 <= f.confidence <= 1 and 0 <= f.start <= f.end < math.inf for f in earlier):
            raise OptionError("earlier must hold finals as a stream gave them")
        start = round(start_sample * SAMPLE_RATE / audio_format.sample_rate)
        session = self._recognizer.open(options, live)
        new_channel = partial(
            ChannelTranscriber,
            self._engine,
            self._pacer,
            session,
            model=self.info.model,
            live=live,
            options=options,
            start=start,
            earlier=earlier,
        )
        audio = decode_stream(chunks, audio_format, split_channels=options.split_channels, resumed=start > 0)
        lag = LagTracker(start) if live else None
        return TranscriptStream(_TranscribeWorker(audio, new_channel, start, lag).start(), lag)


def _load(checkpoint: Checkpoint, backend: Backend, options: ModelOptions) -> LoadedRecognizer:
    VoiceDetector()(np.zeros(FRAME, dtype=np.float32))  # warms it up
    return load_recognizer(checkpoint, backend, options)


class LagTracker:
    """Measures how far a live stream's results are behind its audio, with no clock but this machine's.

    Audio that waits in a buffer is not seen to arrive, so it is taken to have come at speaking pace.
    Time spent waiting for the sender is not held against the stream, and a faster sender earns no credit.
    """

    def __init__(self, start: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._position, self._clock = start, clock
        self._arrivals: deque[tuple[int, float]] = deque(maxlen=_MAX_ARRIVALS)  # a chunk's end, and its time

    def track(self, audio: Iterator[_AudioItem]) -> Iterator[_AudioItem]:
        """Pass the audio through, and estimate when each chunk arrived."""
        arrival = requested = self._clock()
        for item in audio:
            num_samples, now = 0 if isinstance(item, Flush) else item.shape[1], self._clock()
            arrival = min(arrival + num_samples / SAMPLE_RATE + now - requested, now)
            self._position += num_samples
            self._arrivals.append((self._position, arrival))
            yield item
            requested = self._clock()

    def lag(self, audio_seconds: float) -> float:
        """The seconds since the audio up to this time in the stream arrived."""
        position, now = round(audio_seconds * SAMPLE_RATE), self._clock()
        since = now
        for end, arrival in reversed(self._arrivals.copy()):
            if end < position:
                break
            since = arrival
        return round(now - since, 4)


class _TranscribeWorker(StreamWorker[Any]):
    """Reads the audio on its one thread, no faster than the model and the caller take it."""

    def __init__(
        self,
        audio: Generator[_AudioItem, None, list[str]],
        new_channel: Callable[[EventQueue[Event], int], ChannelTranscriber],
        start: int,
        lag: LagTracker | None,
    ) -> None:
        """`audio` returns its warnings about the input. Only a live stream has a `lag`."""
        super().__init__(_MAX_UNREAD_EVENTS)
        self._audio, self._new_channel, self._start, self._lag = audio, new_channel, start, lag
        self._channels: list[ChannelTranscriber] = []
        self._last_progress = start

    def run(self) -> None:
        warnings: list[str] = []

        def audio() -> Iterator[_AudioItem]:
            warnings.extend((yield from self._audio))

        began = time.thread_time()  # this thread's processor time, which leaves out its waiting
        try:
            for item in self._lag.track(audio()) if self._lag else audio():
                self.events.wait_for_room()
                if isinstance(item, Flush):
                    self._flush()
                    self.events.put(Flushed(time=self._seconds))
                else:
                    self._push(item)
        except (InputError, UnavailableError) as error:
            # The audio before the fault still gets its text.
            self._flush(interrupted=isinstance(error, UnavailableError))
            raise
        self._flush()
        self.events.wait_for(lambda: self.events.idle)
        stats = sum((channel.stats for channel in self._channels), Stats(seconds=time.thread_time() - began))
        self.events.put(Done(duration=self._seconds, stats=stats, warnings=tuple(warnings)))

    def _push(self, samples: np.ndarray) -> None:
        if not self._channels:
            self._channels = [self._new_channel(self.events, index) for index in range(len(samples))]
        for channel, channel_samples in zip(self._channels, samples, strict=True):
            channel.push(channel_samples)
        # Progress lets a client drop the audio of a long silence, which no final would acknowledge.
        finalized = min(channel.finalized_position for channel in self._channels)
        if finalized >= self._last_progress + _PROGRESS_INTERVAL:
            self._last_progress = finalized
            self.events.put(Progress(finalized / SAMPLE_RATE))
        if self._lag is not None:
            for channel in self._channels:
                channel.update_partial()

    def _flush(self, *, interrupted: bool = False) -> None:
        for channel in self._channels:
            channel.flush(interrupted=interrupted)

    @property
    def _seconds(self) -> float:
        return (self._channels[0].position if self._channels else self._start) / SAMPLE_RATE


class TranscriptStream(Stream[Event]):
    """A speech stream's events. A live result gets its `lag` at the moment when the caller reads it."""

    def __init__(self, events: EventQueue[Event], lag: LagTracker | None) -> None:
        super().__init__(events)
        self._lag = lag

    def __next__(self) -> Event:
        return next(event for event in self.with_progress() if not isinstance(event, Progress))

    def with_progress(self) -> Iterator[Event | Progress]:
        """The events and `Progress`, which only a server passes on."""
        for event in iter(super().__next__, None):
            if self._lag is not None and isinstance(event, Partial | Final):
                event = replace(event, lag=self._lag.lag(event.end))
            yield event
