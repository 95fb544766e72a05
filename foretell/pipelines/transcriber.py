"""Speech recognition in this process."""

import math
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from foretell.api.errors import OptionError
from foretell.api.events import Event, Final, Flush, Stats, Transcript
from foretell.api.options import SAMPLE_RATE, AudioFormat, ModelOptions, TranscribeOptions
from foretell.asr.loading import Loaded, load_recognizer
from foretell.asr.vad import FRAME, VoiceDetector
from foretell.asr.whisper.model import DEFAULT_MODEL
from foretell.kernels import Backend
from foretell.media.source import open_audio
from foretell.media.stream import decode_stream
from foretell.models.checkpoint import Checkpoint
from foretell.pipelines.channel import Channel
from foretell.pipelines.outbox import Outbox
from foretell.pipelines.pipeline import Pipeline
from foretell.pipelines.speech_stream import EventStream


class Transcriber(Pipeline):
    """A loaded, warm speech model. Many threads may use it at once, and their streams share its batches."""

    def __init__(self, options: ModelOptions = ModelOptions()) -> None:
        super().__init__(options, DEFAULT_MODEL)
        loaded = self._load(lambda name, backend: _load(Checkpoint(name), backend, options))
        self._recognizer = loaded.recognizer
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
            opening = Stats(seconds=time.perf_counter() - began)
            with self.stream(audio.chunks, audio.format, options, live=False) as events:
                transcript = Transcript.from_events(events, audio.warnings)
        return replace(transcript, stats=transcript.stats + opening)

    def stream(
        self,
        chunks: Iterable[bytes | Flush],
        audio_format: AudioFormat = AudioFormat(),
        options: TranscribeOptions = TranscribeOptions(),
        *,
        live: bool = True,
        start_sample: int = 0,
        earlier: Sequence[Final] = (),
    ) -> EventStream:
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

        def open_channel(outbox: Outbox[Event], number: int) -> Channel:
            return Channel(
                self._engine,
                session,
                outbox,
                number=number,
                live=live,
                words=options.words,
                start=start,
                earlier=earlier,
            )

        audio = decode_stream(chunks, audio_format, split_channels=options.split_channels, resumed=start > 0)
        return EventStream(audio, open_channel, live, start)


def _load(checkpoint: Checkpoint, backend: Backend, options: ModelOptions) -> Loaded:
    VoiceDetector()(np.zeros(FRAME, dtype=np.float32))
    return load_recognizer(checkpoint, backend, options)
