"""Speech recognition in this process."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import BinaryIO, Self

import numpy as np

from foretell.api.errors import OptionError
from foretell.api.events import Event, Flush, Stats, Transcript
from foretell.api.options import SAMPLE_RATE, AudioFormat, ModelOptions, TranscribeOptions
from foretell.asr.loading import Loaded, load_recognizer
from foretell.asr.vad import FRAME, VoiceDetector
from foretell.asr.whisper.model import DEFAULT_MODEL
from foretell.decoding.engine import Engine, Job
from foretell.kernels import Backend, select_backend
from foretell.media.source import open_audio
from foretell.media.stream import decode_stream
from foretell.models.checkpoint import Checkpoint
from foretell.pipelines.channel import Channel
from foretell.pipelines.outbox import Outbox
from foretell.pipelines.speech_stream import EventStream


@dataclass(frozen=True)
class ModelInfo:
    """What `ModelOptions` resolved to."""

    model: str
    precision: str
    device: str
    backend: str
    threads: int
    drafter: str
    """What `draft="auto"` uses. Empty for a CTC model."""
    helpers: tuple[str, ...]
    """Other trained parts that are loaded."""


class Transcriber:
    """A loaded, warm speech model. Many threads may use it at once, and their streams share its batches."""

    def __init__(self, options: ModelOptions = ModelOptions()) -> None:
        backend = select_backend(options.device, options.precision, options.threads)
        checkpoint = Checkpoint(options.model or DEFAULT_MODEL)
        self._engine = Engine()
        try:
            loaded = self._engine.submit(_load(checkpoint, backend, options)).result()
        except BaseException:
            self.close()
            raise
        self._recognizer = loaded.recognizer
        where = (backend.precision, str(backend.device), backend.name, backend.threads)
        self.info = ModelInfo(checkpoint.name, *where, loaded.drafter, loaded.helpers)

    def transcribe(
        self,
        source: str | os.PathLike[str] | bytes | BinaryIO | np.ndarray,
        options: TranscribeOptions = TranscribeOptions(),
        audio_format: AudioFormat | None = None,
    ) -> Transcript:
        """Transcribe a whole recording: a path, a file's bytes, an open file, or samples at 16 kHz."""
        began = time.perf_counter()
        with open_audio(source, audio_format, split_channels=options.split_channels) as audio:
            opening = Stats(seconds=time.perf_counter() - began)
            with self.stream(audio.chunks, audio.format, options, live=False) as events:
                transcript = Transcript.from_events(events)
        return replace(transcript, stats=transcript.stats + opening)

    def stream(
        self,
        chunks: Iterable[bytes | Flush],
        audio_format: AudioFormat = AudioFormat(),
        options: TranscribeOptions = TranscribeOptions(),
        *,
        live: bool = True,
        start_sample: int = 0,
    ) -> EventStream:
        """Transcribe audio as it arrives. `chunks` is read on another thread, no faster than it is decoded.

        With `live` there are partials, and a pause ends an utterance at once. Without it there are only
        finals, cut for throughput. `start_sample`, at the stream's own rate, numbers the first sample sent.
        """
        if start_sample < 0 or (start_sample and audio_format.encoding == "container"):
            raise OptionError("start_sample must not be negative, and needs a raw encoding")
        start = round(start_sample * SAMPLE_RATE / audio_format.sample_rate)
        session = self._recognizer.open(options, live)

        def open_channel(outbox: Outbox[Event], number: int) -> Channel:
            return Channel(
                self._engine, session, outbox, number=number, live=live, words=options.words, start=start
            )

        audio = decode_stream(chunks, audio_format, split_channels=options.split_channels)
        return EventStream(audio, open_channel, live, start)

    def close(self) -> None:
        """Stop the model's thread. Streams that still need it end with `UnavailableError`."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _load(checkpoint: Checkpoint, backend: Backend, options: ModelOptions) -> Job[Loaded]:
    # On the engine's thread, because torch keeps a team of threads for each thread that calls it.
    backend.claim_threads()
    VoiceDetector()(np.zeros(FRAME, dtype=np.float32))
    yield None
    return load_recognizer(checkpoint, backend, options)
