"""The audio that each stream of a load plays, and when it starts."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from foretell.api.errors import InputError, OptionError
from foretell.api.options import SAMPLE_RATE, AudioFormat
from foretell.media.source import open_audio

FORMAT = AudioFormat(encoding="s16le")
BYTES_PER_SECOND = 2 * SAMPLE_RATE
MESSAGE_BYTES = BYTES_PER_SECOND // 10

_MIN_SECONDS, _MAX_SECONDS = 0.1, 86_400


def check_seconds(seconds: float) -> None:
    if not _MIN_SECONDS <= seconds <= _MAX_SECONDS:
        raise OptionError(f"seconds must be between {_MIN_SECONDS} and {_MAX_SECONDS}, not {seconds}")


def read_clips(paths: Iterable[str | os.PathLike[str]], seconds: float) -> list[bytes]:
    """Decode the first `seconds` of each file to `FORMAT` now, so that playing costs nothing."""
    check_seconds(seconds)
    return [_read(path, _to_bytes(seconds)) for path in paths]


def _read(path: str | os.PathLike[str], limit: int) -> bytes:
    clip = bytearray()
    try:
        with open_audio(path) as audio:
            for chunk in audio.chunks:
                clip += (np.frombuffer(chunk, "<f4").clip(-1, 1) * 32767).astype("<i2").tobytes()
                if len(clip) >= limit:
                    break
    except InputError as error:
        name = os.fspath(path)
        raise InputError(str(error) if f" {name}:" in str(error) else f"{name}: {error}") from error
    return bytes(clip[:limit])


def _to_bytes(seconds: float) -> int:
    return 2 * round(seconds * SAMPLE_RATE)


def rotation(clips: Sequence[bytes], stream: int, streams: int) -> list[bytes]:
    """The clips in the order of one stream. Streams start as far apart in the list as they can."""
    first = stream * max(len(clips) // streams, 1) % len(clips)
    return [*clips[first:], *clips[:first]]


def start_delay(clips: Sequence[bytes], stream: int, streams: int, seconds: float, pause: float) -> float:
    """Starts are spread over one clip, so that utterances end apart, but over little of a short run."""
    period = sum(map(len, clips)) / len(clips) / BYTES_PER_SECOND + pause
    return min(period, seconds / 6) * stream / streams


def messages(clips: Sequence[bytes], seconds: float, pause: float) -> Iterator[bytes]:
    """The clips over and over, each followed by `pause` of silence. The one playing at `seconds` is cut."""
    left, silence, rest = _to_bytes(seconds), bytes(_to_bytes(pause)), b""
    for clip in itertools.cycle(clips):
        if left <= 0:
            break
        # A long clip is never copied whole: each stream would hold its own copy.
        for part in (memoryview(clip)[:left], memoryview(silence)):
            for at in range(0, len(part), MESSAGE_BYTES):
                rest += part[at : at + MESSAGE_BYTES]
                if len(rest) >= MESSAGE_BYTES:
                    yield rest[:MESSAGE_BYTES]
                    rest = rest[MESSAGE_BYTES:]
        left -= len(clip) + len(silence)
    if rest:
        yield rest
