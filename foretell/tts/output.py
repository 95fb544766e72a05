"""From a voice's samples to the sound that a request asked for: its speed, sample rate and encoding."""

import contextlib
from fractions import Fraction

import av
import numpy as np
import soxr

from foretell.api.speak import Audio, SpeakOptions
from foretell.media.writers import AudioEncoder


class OutputConverter:
    """Converts one sentence. It holds back a few milliseconds until `last`."""

    def __init__(self, sample_rate: int, output_rate: int, options: SpeakOptions) -> None:
        self._rate, self._encoding = output_rate, options.encoding
        self._tempo = None if options.speed == 1 else _Tempo(options.speed, sample_rate)
        self._resampler = (
            None if sample_rate == output_rate else soxr.ResampleStream(sample_rate, output_rate, 1)
        )
        self._encoder = None if options.encoding == "s16le" else AudioEncoder(options.encoding)

    def convert(self, samples: np.ndarray, last: bool = False) -> Audio:
        """`samples` is fp32 [num_samples], from -1 to 1."""
        if self._tempo:
            samples = self._tempo.stretch(samples, last)
        if self._resampler:
            samples = self._resampler.resample_chunk(samples, last)
        pcm = (samples.clip(-1, 1) * 32767).round().astype("<i2").tobytes()
        if self._encoder:
            pcm = (pcm and self._encoder.add(pcm, self._rate)) + (self._encoder.close() if last else b"")
        return Audio(pcm=pcm, sample_rate=self._rate, encoding=self._encoding)


class _Tempo:
    """Changes the speed and keeps the pitch, with FFmpeg's `atempo`.

    Piper's own length scale rounds each phoneme up to whole frames, and so cannot give the speed that is
    asked for. Speech-token models have no such setting.
    """

    def __init__(self, speed: float, sample_rate: int) -> None:
        self._graph, self._rate, self._position = av.filter.Graph(), sample_rate, 0
        self._graph.threads = 1
        stages = 1 if 0.5 <= speed <= 2 else 2  # That is the range of one stage that skips no samples.
        self._graph.link_nodes(
            self._graph.add_abuffer(
                format="flt", sample_rate=sample_rate, layout="mono", time_base=Fraction(1, sample_rate)
            ),
            *(self._graph.add("atempo", str(speed ** (1 / stages))) for _ in range(stages)),
            self._graph.add("abuffersink"),
        ).configure()

    def stretch(self, samples: np.ndarray, last: bool) -> np.ndarray:
        if len(samples):
            frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = self._rate, self._position
            self._position += len(samples)
            self._graph.push(frame)
        if last:
            self._graph.push(None)
        pieces = [samples[:0]]
        with contextlib.suppress(av.BlockingIOError, av.EOFError):
            while True:
                pieces.append(self._graph.pull().to_ndarray()[0])
        return np.concatenate(pieces)
