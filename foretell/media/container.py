"""Decodes anything that describes itself, from a file or a stream, by choosing a route for it."""

import contextlib
import itertools
import logging
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from foretell.api.errors import InputError, OverloadedError
from foretell.media import mp4, ogg, sniff, wav
from foretell.media.ffmpeg import open_container
from foretell.media.frames import FrameBuffer
from foretell.media.pcm import Block
from foretell.media.reader import FileReader, Reader
from foretell.media.track import Track

logger = logging.getLogger(__name__)

MAX_SPOOL_BYTES = 1 << 30
_MAX_TRAILING_BYTES = 4096
"""More than this after a WAV is unlikely to be padding or a tag."""


@dataclass(frozen=True)
class Opened:
    """Comes once, before any audio, when the header has been read."""

    duration: float | None


def decode_container(
    reader: Reader, frames: FrameBuffer, demuxer: str | None = None
) -> Generator[Opened | Block, None, None]:
    """Decode to the end. While `reader` waits for bytes, audio decoded so far can be taken from `frames`."""
    sniff.skip_id3(reader)
    head = reader.peek(12)
    if not head:
        raise InputError("the audio is empty: it holds no samples")
    try:
        if wav.is_wav(head):
            yield from _decode_wav(reader, frames)
            return
        demuxer = demuxer or sniff.demuxer_name(reader)
        if demuxer == "ogg":
            yield from _decode_ogg(reader, frames)
        elif reader.size is None and _needs_seeking(reader, demuxer):
            with _spooled(reader) as file:
                yield from _decode_track(file, frames, demuxer)
        else:
            yield from _decode_track(reader, frames, demuxer)
    except InputError:
        yield from frames.take()
        raise


def _decode_track(reader: Reader, frames: FrameBuffer, demuxer: str | None) -> Iterator[Opened | Block]:
    if demuxer == "mov" and reader.size is None:
        reader = Reader(mp4.checked_bytes(reader))
    elif demuxer == "mov":
        mp4.check_file(reader)
    packets = sniff.mp3_frames(reader)
    cut = reader.size is not None and reader.position + sniff.declared_size(reader.peek(128)) > reader.size
    with open_container(reader, demuxer) as container:
        track = Track(container, reader, probed=demuxer is None, packets=packets)
        yield Opened(track.duration)
        yield from track.blocks(frames)
    if cut:
        raise InputError("the audio is truncated: the file is shorter than its header says")


def _decode_part(chunks: Iterator[bytes], frames: FrameBuffer, demuxer: str) -> Iterator[Block]:
    reader = Reader(chunks)
    with open_container(reader, demuxer) as container:
        yield from Track(container, reader, probed=False).blocks(frames)


def _decode_wav(reader: Reader, frames: FrameBuffer) -> Iterator[Opened | Block]:
    header = wav.read_header(reader)
    size = header.data_bytes
    if size is None and reader.size is not None:
        size = reader.size - reader.position
    yield Opened(size / header.bytes_per_second if size and header.bytes_per_second else None)
    while True:
        chunks = wav.read_data(reader, header.data_bytes)
        if header.pcm is None:
            yield from _decode_part(itertools.chain([header.minimal], chunks), frames, "wav")
        else:
            for chunk in chunks:
                yield from header.pcm.decode(chunk)
        reader.skip(header.end - reader.position)
        # Some recorders send each piece of a stream as a WAV of its own.
        if not wav.is_wav(reader.peek(12)):
            break
        header = wav.read_header(reader)
    if len(reader.peek(_MAX_TRAILING_BYTES)) == _MAX_TRAILING_BYTES and reader.peek(3) != b"ID3":
        logger.warning("the input goes on after the end that its WAV header gives; the rest is ignored")


def _decode_ogg(reader: Reader, frames: FrameBuffer) -> Iterator[Opened | Block]:
    duration = None
    if reader.size is not None:
        start = reader.position
        # Only the duration is wanted here. A fault is met again below, after the audio that precedes it.
        with contextlib.suppress(InputError), open_container(reader, "ogg") as container:
            duration = Track(container, reader, probed=False).duration
        reader.seek(start)
    yield Opened(duration)
    while reader.peek(1):
        yield from _decode_part(ogg.read_link(reader), frames, "ogg")


def _needs_seeking(reader: Reader, demuxer: str | None) -> bool:
    return demuxer in ("caf", "wv", "ape") or (demuxer == "mov" and not mp4.is_streamable(reader))


@contextlib.contextmanager
def _spooled(reader: Reader) -> Iterator[FileReader]:
    with tempfile.TemporaryFile() as file:
        while chunk := reader.read_some():
            if reader.position > MAX_SPOOL_BYTES:
                raise InputError(
                    f"the stream is too large: one with its index at the end may have {MAX_SPOOL_BYTES} "
                    "bytes at most; send WebM, Ogg, or MP4 written with -movflags faststart"
                )
            try:
                file.write(chunk)
            except OSError as error:
                raise OverloadedError(f"the stream cannot be stored: {error.strerror}") from error
        file.seek(0)
        yield FileReader(file)
