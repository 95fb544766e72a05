"""Opens a file, bytes or an array as 16 kHz samples that are ready to stream."""

import io
import itertools
import os
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from foretell.api.errors import InputError
from foretell.api.events import Flush
from foretell.api.options import MAX_CHANNELS, SAMPLE_RATE, AudioFormat
from foretell.api.shutdown import Closeable
from foretell.media.container import decode_container
from foretell.media.convert import BLOCK_SECONDS, convert
from foretell.media.pcm import Block, Samples, Silence, is_gap, to_float
from foretell.media.reader import FileReader, open_path, read_chunks
from foretell.media.stream import decode_stream
from foretell.media.timeline import Timeline

AudioSource = str | os.PathLike[str] | bytes | BinaryIO | NDArray[Any]

_SAMPLE_BYTES = 4
_CHUNK_SAMPLES = 3 * SAMPLE_RATE
_SILENCE_BYTES = 1 << 20
_MESSAGES_PER_SECOND = 10
_HEADERLESS = {".gsm": "gsm", ".g722": "g722", ".g729": "g729", ".sln": "sln", ".ul": "mulaw", ".al": "alaw"}
"""Telephony formats that only the file's name identifies, with FFmpeg's names for them."""


@dataclass
class Audio(Closeable):
    """Audio to read once. It closes when `chunks` ends or fails; use `with` if you may stop sooner."""

    format: AudioFormat
    """Always f32le at 16 kHz."""
    duration: float | None
    """Seconds according to the header, if it says. An estimate for some formats."""
    chunks: Iterator[bytes]
    """Whole interleaved samples, decoded on demand. A gap in the container's timestamps is silence."""
    resources: ExitStack = field(default_factory=ExitStack, repr=False)
    warnings: list[str] = field(default_factory=list)
    """What has been logged about the input so far, such as which of several tracks is read."""

    def close(self) -> None:
        self.resources.close()


def open_audio(
    source: AudioSource, audio_format: AudioFormat | None = None, *, split_channels: bool = False
) -> Audio:
    """Open a local path, the bytes of a file, a binary file (which is left open) or an array.

    An array holds float or int16 samples, as [samples], [channels, samples] or [samples, channels], at the
    rate in `audio_format`. Faults raise `InputError`: here if they are at a file's start, else from `chunks`.
    """
    audio_format = audio_format or AudioFormat()
    decoded: Generator[Samples | Flush, None, object]
    live, timeline, demuxer = False, Timeline(), None
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            demuxer = _HEADERLESS.get(Path(source).suffix.lower())
            source = stack.enter_context(open_path(source))
        elif isinstance(source, bytes | bytearray | memoryview):
            source = io.BytesIO(source)

        if isinstance(source, np.ndarray):
            decoded = convert(_array_blocks(source, audio_format, timeline), split_channels=split_channels)
        elif isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
            kind = type(source).__name__
            raise InputError(f"audio must be a path, bytes, a binary file or an array, not {kind}")
        elif live := not (hasattr(source, "seekable") and source.seekable()):
            chunks = read_chunks(source)
            decoded = decode_stream(chunks, audio_format, split_channels=split_channels, timeline=timeline)
        elif audio_format.encoding != "container":
            reader = FileReader(source)
            count = (reader.size - reader.position) // audio_format.frame_bytes
            timeline.duration = count / audio_format.sample_rate
            decoded = decode_stream(read_chunks(source), audio_format, split_channels=split_channels)
        else:
            rest = decode_container(FileReader(source), timeline, audio_format.track, demuxer)
            stack.callback(_stop, rest)
            head = list(itertools.islice(rest, 1))  # This reads the header, for its duration and its faults.
            decoded = convert(itertools.chain(head, rest), split_channels=split_channels)
        stack.callback(_stop, decoded)
        blocks = (item for item in decoded if not isinstance(item, Flush))
        # Headers can be wrong about channels (parametric stereo, for one), so the first samples decide.
        first = [next(blocks)] if split_channels else []
        channels, resources = len(first[0]) if first else 1, stack.pop_all()
    return Audio(
        format=AudioFormat(encoding="f32le", channels=channels),
        duration=None if live else timeline.duration,
        chunks=_chunks(itertools.chain(first, blocks), channels, resources, live=live),
        resources=resources,
        warnings=timeline.warnings,
    )


def paced(
    audio: Audio,
    *,
    realtime: bool,
    clock: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], object] = time.sleep,
) -> Iterator[bytes]:
    """Cut into 100 ms messages. With `realtime`, give each when its last sample would have been spoken."""
    bytes_per_second = SAMPLE_RATE * audio.format.channels * _SAMPLE_BYTES
    start, sent = clock(), 0
    for message in _rechunk(audio.chunks, bytes_per_second // _MESSAGES_PER_SECOND, split_silence=realtime):
        sent += len(message)
        # Deadlines count from the start, so that a late message does not delay the rest.
        if realtime and (wait := start + sent / bytes_per_second - clock()) > 0:
            sleep(wait)
        yield message


def _rechunk(chunks: Iterator[bytes], size: int, *, split_silence: bool) -> Iterator[bytes]:
    """Chunks of `size` bytes. The remainder comes out before the end, an error or an unsplit `Silence`."""
    rest = b""
    try:
        for chunk in chunks:
            if isinstance(chunk, Silence) and not split_silence:
                yield from filter(None, (rest, chunk))
                rest = b""
                continue
            data = rest + chunk
            whole = len(data) - len(data) % size
            rest = data[whole:]
            yield from (data[start : start + size] for start in range(0, whole, size))
    except InputError:
        if rest:
            yield rest
        raise
    if rest:
        yield rest


def _chunks(blocks: Iterator[Samples], channels: int, resources: ExitStack, *, live: bool) -> Iterator[bytes]:
    with resources:
        pieces = itertools.chain.from_iterable(map(_interleave, blocks))
        size = _CHUNK_SAMPLES * channels * _SAMPLE_BYTES
        yield from pieces if live else _rechunk(pieces, size, split_silence=False)


def _interleave(samples: Samples) -> Iterator[bytes]:
    """A block as f32le. Most of a long gap is one `Silence` over and over, so that it takes no memory."""
    step = _SILENCE_BYTES // (_SAMPLE_BYTES * len(samples))
    if samples.shape[1] >= step and is_gap(samples):
        yield from itertools.repeat(Silence(step * _SAMPLE_BYTES * len(samples)), samples.shape[1] // step)
        samples = samples[:, : samples.shape[1] % step]
    if samples.size:
        yield samples.T.astype("<f4", copy=False).tobytes()


def _stop(decoder: Generator[object, None, object]) -> None:
    # A client's sending thread may be inside the generator. It is then closed when that thread lets go.
    with suppress(ValueError):
        decoder.close()


def _array_blocks(array: NDArray[Any], audio_format: AudioFormat, timeline: Timeline) -> Iterator[Block]:
    if audio_format.track:
        raise InputError(f"there is no audio track {audio_format.track}: an array has only track 0")
    if array.dtype.kind != "f" and array.dtype != np.int16:
        raise InputError(f"an array of samples must be float or int16, not {array.dtype}")
    if array.ndim not in (1, 2) or min(np.atleast_2d(array).shape) > MAX_CHANNELS:
        raise InputError(
            f"an array of samples must be [samples], or have a second axis of at most {MAX_CHANNELS} "
            f"channels, not shape {array.shape}"
        )
    if not array.size:
        raise InputError("the audio is empty: it holds no samples")
    # Libraries disagree on the order of the axes, but no recording has more channels than samples.
    values = array.T if array.ndim == 2 and array.shape[0] > array.shape[1] else np.atleast_2d(array)
    rate, step = audio_format.sample_rate, BLOCK_SECONDS * audio_format.sample_rate
    timeline.duration = values.shape[1] / rate
    return (Block(to_float(values[:, at : at + step]), rate) for at in range(0, values.shape[1], step))


def read_samples(path: os.PathLike[str]) -> np.ndarray:
    """A whole recording in memory: fp32 [samples], mono at 16 kHz."""
    with open_audio(path) as audio:
        return np.frombuffer(b"".join(audio.chunks), dtype="<f4").copy()
