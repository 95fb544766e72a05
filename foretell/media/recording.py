"""Writes sound as a WAV, FLAC or Opus file, or raw."""

from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer

from foretell.media.target import check_writable, writing

_FORMATS = {
    ".wav": ("wav", "pcm_s16le"),
    ".flac": ("flac", "flac"),
    ".opus": ("ogg", "libopus"),
    ".ogg": ("ogg", "libopus"),
    ".pcm": ("s16le", "pcm_s16le"),
}
_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)


class Recording:
    """The path is checked at once, but a file that is there is not replaced until the first sound."""

    def __init__(self, path: Path) -> None:
        check_writable(path, _FORMATS)
        self._path = path
        self._output: tuple[OutputContainer, av.AudioStream] | None = None
        self._count = 0

    def add(self, pcm: bytes, sample_rate: int) -> None:
        """Mono, 16 bits, little-endian."""
        with writing(self._path):
            container, stream = self._output = self._output or self._open(sample_rate)
            samples = np.frombuffer(pcm, "<i2").astype(np.int16)
            frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
            frame.sample_rate, frame.pts = sample_rate, self._count
            container.mux(stream.encode(frame))
        self._count += len(samples)

    def close(self) -> None:
        if self._output is not None:
            (container, stream), self._output = self._output, None
            with writing(self._path), container:
                container.mux(stream.encode(None))

    def _open(self, rate: int) -> tuple[OutputContainer, av.AudioStream]:
        kind, codec = _FORMATS[self._path.suffix.lower()]
        # An absolute path, so that FFmpeg cannot take its start for a protocol.
        container = av.open(str(self._path.absolute()), "w", format=kind)
        rate = _OPUS_RATES[-1] if codec == "libopus" and rate not in _OPUS_RATES else rate
        stream = container.add_stream(codec, rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        return container, stream
