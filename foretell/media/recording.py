"""Encodes sound: into a file, or into bytes as it comes."""

import io
from pathlib import Path
from typing import Any, Literal

import av
import numpy as np

from foretell.media.target import OutputFile

Kind = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]

_FORMATS: dict[Kind, tuple[str, str]] = {
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "flac": ("flac", "flac"),
    "wav": ("wav", "pcm_s16le"),
    "pcm": ("s16le", "pcm_s16le"),
}
_SUFFIXES: dict[str, Kind] = {".wav": "wav", ".flac": "flac", ".opus": "opus", ".ogg": "opus", ".pcm": "pcm"}
_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)


class _Muxer:
    def __init__(self, target: Any, kind: Kind, rate: int, **options: str) -> None:
        container, codec = _FORMATS[kind]
        self._container = av.open(target, "w", format=container, options=options)
        rate = _OPUS_RATES[-1] if kind == "opus" and rate not in _OPUS_RATES else rate
        stream = self._container.add_stream(codec, rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        self._stream, self._count = stream, 0

    def add(self, pcm: bytes, sample_rate: int) -> None:
        samples = np.frombuffer(pcm, "<i2").astype(np.int16)
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.sample_rate, frame.pts = sample_rate, self._count
        self._container.mux(self._stream.encode(frame))
        self._count += len(samples)

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode(None))


class AudioWriter:
    """The path is checked at once, and opened at the first sound. After `close`, commit the `file`."""

    def __init__(self, path: Path) -> None:
        self.file = OutputFile(path, _SUFFIXES)
        self._kind = _SUFFIXES[path.suffix.lower()]
        self._muxer: _Muxer | None = None

    def add(self, pcm: bytes, sample_rate: int) -> None:
        """Mono, 16 bits, little-endian."""
        with self.file.writing():
            self._muxer = self._muxer or _Muxer(self.file.begin(), self._kind, sample_rate)
            self._muxer.add(pcm, sample_rate)

    def close(self) -> None:
        with self.file.writing():
            muxer, self._muxer = self._muxer, None
            if muxer is not None:
                muxer.close()


class _Pipe(io.BytesIO):
    def seekable(self) -> bool:
        return False


class Encoder:
    """Each call returns the bytes that are ready. A WAV header has no length, as in any stream.

    FLAC comes whole at the end, since many readers refuse it without its length.
    """

    def __init__(self, kind: Kind, rate: int | None = None) -> None:
        """`rate` is that of the output. None keeps the input's."""
        self._kind, self._rate = kind, rate
        self._file = io.BytesIO() if kind == "flac" else _Pipe()
        self._muxer: _Muxer | None = None

    def add(self, pcm: bytes, sample_rate: int) -> bytes:
        if self._muxer is None:
            options = {"flush_packets": "1", "fflags": "+bitexact", "page_duration": "100000"}
            self._muxer = _Muxer(self._file, self._kind, self._rate or sample_rate, **options)
        self._muxer.add(pcm, sample_rate)
        return b"" if self._file.seekable() else self._take()

    def close(self) -> bytes:
        muxer, self._muxer = self._muxer, None
        if muxer is not None:
            muxer.close()
        return self._take()

    def _take(self) -> bytes:
        data = self._file.getvalue()
        self._file.seek(0)
        self._file.truncate()
        return data
