"""Encodes audio and video with PyAV: into an output file, or into bytes for a streamed reply."""

import io
from collections.abc import Collection, Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

import av
import numpy as np
from PIL import Image

from foretell.media.output import OutputFile

AudioCodec = Literal["mp3", "opus", "aac", "flac", "wav", "pcm", "mulaw", "alaw"]

_AUDIO_FORMATS: dict[AudioCodec, tuple[str, str]] = {  # FFmpeg's muxer and encoder
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "flac": ("flac", "flac"),
    "wav": ("wav", "pcm_s16le"),
    "pcm": ("s16le", "pcm_s16le"),
    "mulaw": ("mulaw", "pcm_mulaw"),
    "alaw": ("alaw", "pcm_alaw"),
}
_SUFFIXES: dict[str, AudioCodec] = {
    ".wav": "wav",
    ".flac": "flac",
    ".opus": "opus",
    ".ogg": "opus",
    ".pcm": "pcm",
}
_OPUS_RATES = (8000, 12000, 16000, 24000, 48000)


class _Muxer:
    """An output container with one stream."""

    def __init__(self, target: Any, muxer: str, encoder: str, rate: int | Fraction, **options: str) -> None:
        self._container = av.open(target, "w", format=muxer, options=options)
        self._stream: Any = self._container.add_stream(encoder, rate)
        self.codec: Any = self._stream.codec_context
        self._pts = 0

    def write(self, frame: av.AudioFrame | av.VideoFrame, duration: int) -> None:
        frame.pts = self._pts
        self._container.mux(self._stream.encode(frame))
        self._pts += duration

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode(None))


class _AudioMuxer(_Muxer):
    def __init__(
        self, target: Any, codec: AudioCodec, rate: int, encoding: str = "s16le", **options: str
    ) -> None:
        """Another `encoding` replaces the 16-bit samples of WAV or raw PCM."""
        muxer, encoder = _AUDIO_FORMATS[codec]
        rate = _OPUS_RATES[-1] if codec == "opus" and rate not in _OPUS_RATES else rate
        super().__init__(
            target, muxer.replace("s16le", encoding), encoder.replace("s16le", encoding), rate, **options
        )
        self.codec.layout = "mono"


def _audio_frame(pcm: bytes, sample_rate: int) -> av.AudioFrame:
    samples = np.frombuffer(pcm, "<i2").astype(np.int16)
    frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
    frame.sample_rate = sample_rate
    return frame


class FileWriter:
    """The path is checked at once, and opened at the first `add`. After `close`, commit the `file`."""

    def __init__(self, path: Path, suffixes: Collection[str]) -> None:
        self.file, self._suffix = OutputFile(path, suffixes), path.suffix.lower()
        self._muxer: _Muxer | None = None

    def close(self) -> None:
        with self.file.writing():
            muxer, self._muxer = self._muxer, None
            if muxer is not None:
                muxer.close()


class AudioWriter(FileWriter):
    def __init__(self, path: Path, encoding: str = "s16le") -> None:
        """`encoding` is that of the file's samples. Only WAV and raw PCM can hold `mulaw` or `alaw`."""
        super().__init__(path, _SUFFIXES if encoding == "s16le" else (".wav", ".pcm"))
        self._encoding = encoding

    def add(self, pcm: bytes, sample_rate: int) -> None:
        """`pcm` is mono s16le."""
        with self.file.writing():
            self._muxer = self._muxer or _AudioMuxer(
                self.file.begin(), _SUFFIXES[self._suffix], sample_rate, self._encoding
            )
            self._muxer.write(_audio_frame(pcm, sample_rate), len(pcm) // 2)


class VideoWriter(FileWriter):
    def __init__(self, path: Path, rate: Fraction) -> None:
        super().__init__(path, (".mp4", ".gif"))
        self._rate = rate

    def add(self, pictures: Iterable[np.ndarray]) -> None:
        """Each is uint8 [height, width, 3], and all have the same even sizes."""
        for picture in pictures:
            with self.file.writing():
                self._muxer = self._muxer or self._open(*picture.shape[:2])
                frame = _palettize(picture) if self._suffix == ".gif" else av.VideoFrame.from_ndarray(picture)
                frame.time_base = 1 / self._rate
                self._muxer.write(frame, 1)

    def _open(self, height: int, width: int) -> _Muxer:
        if self._suffix == ".gif":
            muxer = _Muxer(self.file.begin(), "gif", "gif", self._rate)
            muxer.codec.pix_fmt = "pal8"
        else:
            muxer = _Muxer(self.file.begin(), "mp4", "h264", self._rate)
            muxer.codec.pix_fmt, muxer.codec.options = "yuv420p", {"preset": "veryfast"}
        muxer.codec.height, muxer.codec.width = height, width
        muxer.codec.thread_count = 1  # More would still be at work during the next episode.
        return muxer


def _palettize(picture: np.ndarray) -> av.VideoFrame:
    """A frame with a palette of its own. FFmpeg's fixed one has only four levels of blue."""
    image = Image.fromarray(picture).quantize(method=Image.Quantize.FASTOCTREE)
    colours = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
    palette = np.full((256, 4), 255, np.uint8)  # ARGB
    palette[: len(colours), 1:] = colours
    return av.VideoFrame.from_ndarray((np.asarray(image), palette), format="pal8")  # type: ignore[arg-type]


class _Pipe(io.BytesIO):
    def seekable(self) -> bool:
        return False


class AudioEncoder:
    """Encodes a stream: each call returns the bytes that are ready. A WAV header therefore has no length.

    FLAC comes whole at the end, since many readers refuse it without its length.
    """

    def __init__(self, codec: AudioCodec, rate: int | None = None) -> None:
        """`rate` is that of the output. None keeps the input's."""
        self._codec, self._rate = codec, rate
        self._file = io.BytesIO() if codec == "flac" else _Pipe()
        self._muxer: _Muxer | None = None

    def add(self, pcm: bytes, sample_rate: int) -> bytes:
        if self._muxer is None:
            options = {"flush_packets": "1", "fflags": "+bitexact"}
            if self._codec == "opus":
                options["page_duration"] = "100000"  # microseconds; Ogg's default holds back a second
            self._muxer = _AudioMuxer(self._file, self._codec, self._rate or sample_rate, **options)
        self._muxer.write(_audio_frame(pcm, sample_rate), len(pcm) // 2)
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
