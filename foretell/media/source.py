"""Opens a file, bytes or an array as 16 kHz samples that are ready to stream."""

import io
import itertools
import os
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from foretell.api.errors import InputError
from foretell.api.events import Flush
from foretell.api.options import MAX_CHANNELS, SAMPLE_RATE, AudioFormat
from foretell.media.container import Opened, decode_container
from foretell.media.convert import BLOCK_SECONDS, convert
from foretell.media.pcm import SAMPLE_BYTES, Block, Samples, Silence, is_gap, to_float
from foretell.media.reader import FileReader, open_path, read_chunks
from foretell.media.stream import decode_stream
from foretell.media.timeline import Timeline

AudioSource = str | os.PathLike[str] | bytes | BinaryIO | NDArray[Any]

_Decoded = Generator[Samples | Flush, None, object]
_SAMPLE_BYTES = 4
_CHUNK_SAMPLES = 3 * SAMPLE_RATE
_SILENCE_BYTES = 1 << 20
_MESSAGES_PER_SECOND = 10
_HEADERLESS = {".gsm": "gsm", ".g722": "g722", ".g729": "g729", ".sln": "sln", ".ul": "mulaw", ".al": "alaw"}
"""Telephony formats that only the file's name identifies, with FFmpeg's names for them."""


@dataclass
class Audio:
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_audio(
    source: AudioSource, audio_format: AudioFormat | None = None, *, split_channels: bool = False
) -> Audio:
    """Open a local path, the bytes of a file, a binary file (which is left open) or an array.

    An array holds float or int16 samples, as [samples], [channels, samples] or [samples, channels], at the
    rate in `audio_format`. Faults raise `InputError`: here if a file's header shows them, else from `chunks`.
    """
    audio_format = audio_format or AudioFormat()
    duration: float | None
    live, timeline = False, Timeline()
    with ExitStack() as stack:
        if isinstance(source, np.ndarray):
            if audio_format.track:
                raise InputError(f"there is no audio track {audio_format.track}: an array has only track 0")
            duration, decoded = _open_array(source, audio_format.sample_rate, split_channels)
        else:
            demuxer = None
            if isinstance(source, str | os.PathLike):
                demuxer = _HEADERLESS.get(Path(source).suffix.lower())
                source = stack.enter_context(open_path(source))
            elif isinstance(source, bytes | bytearray | memoryview):
                source = io.BytesIO(source)
            elif isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
                kind = type(source).__name__
                raise InputError(f"audio must be a path, bytes, a binary file or an array, not {kind}")
            live = not (hasattr(source, "seekable") and source.seekable())
            if live:
                duration = None
                decoded = decode_stream(
                    read_chunks(source), audio_format, split_channels=split_channels, timeline=timeline
                )
            else:
                duration, decoded = _open_file(source, audio_format, demuxer, split_channels, timeline, stack)
        stack.callback(_stop, decoded)
        blocks = (item for item in decoded if not isinstance(item, Flush))
        # Headers can be wrong about channels (parametric stereo, for one), so the first samples decide.
        first = [next(blocks)] if split_channels else []
        resources = stack.pop_all()
    return Audio(
        format=AudioFormat(encoding="f32le", channels=len(first[0]) if first else 1),
        duration=duration,
        chunks=_interleaved(itertools.chain(first, blocks), resources, live=live),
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
    for message in _recut(audio.chunks, bytes_per_second // _MESSAGES_PER_SECOND, cut_gaps=realtime):
        sent += len(message)
        # Deadlines count from the start, so that a late message does not delay the rest.
        if realtime and (wait := start + sent / bytes_per_second - clock()) > 0:
            sleep(wait)
        yield message


def _recut(chunks: Iterator[bytes], size: int, *, cut_gaps: bool) -> Iterator[bytes]:
    rest = b""
    try:
        for chunk in chunks:
            if isinstance(chunk, Silence) and not cut_gaps:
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


def _interleaved(blocks: Iterator[Samples], resources: ExitStack, *, live: bool) -> Iterator[bytes]:
    held: list[bytes] = []
    count = 0
    with resources:
        try:
            for samples in blocks:
                step = _SILENCE_BYTES // (_SAMPLE_BYTES * len(samples))
                if samples.shape[1] >= step and is_gap(samples):
                    if held:
                        yield b"".join(held)
                        held, count = [], 0
                    silence = Silence(step * _SAMPLE_BYTES * len(samples))
                    yield from itertools.repeat(silence, samples.shape[1] // step)
                    if not (samples := samples[:, : samples.shape[1] % step]).size:
                        continue
                held.append(samples.T.astype("<f4", copy=False).tobytes())
                count += samples.shape[1]
                if live or count >= _CHUNK_SAMPLES:
                    yield b"".join(held)
                    held, count = [], 0
        except InputError:
            if held:
                yield b"".join(held)
            raise
        if held:
            yield b"".join(held)


def _stop(decoder: Generator[object, None, object]) -> None:
    # A client's sending thread may be inside the generator. It is then closed when that thread lets go.
    with suppress(ValueError):
        decoder.close()


def _open_file(
    file: BinaryIO,
    audio_format: AudioFormat,
    demuxer: str | None,
    split_channels: bool,
    timeline: Timeline,
    stack: ExitStack,
) -> tuple[float | None, _Decoded]:
    reader = FileReader(file)
    if audio_format.encoding != "container":
        frame_bytes = SAMPLE_BYTES[audio_format.encoding] * audio_format.channels
        duration = (reader.size - reader.position) // frame_bytes / audio_format.sample_rate
        return duration, decode_stream(read_chunks(file), audio_format, split_channels=split_channels)

    items = decode_container(reader, timeline, audio_format.track, demuxer)
    stack.callback(_stop, items)
    opened = next(items)
    assert isinstance(opened, Opened)
    blocks = (item for item in items if isinstance(item, Block))
    return opened.duration, convert(blocks, split_channels=split_channels)


def _open_array(array: NDArray[Any], rate: int, split_channels: bool) -> tuple[float, _Decoded]:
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
    step = BLOCK_SECONDS * rate
    blocks = (Block(to_float(values[:, at : at + step]), rate) for at in range(0, values.shape[1], step))
    return values.shape[1] / rate, convert(blocks, split_channels=split_channels)
