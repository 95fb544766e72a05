"""Decodes an audio container, from a file or a stream. Files that are joined end to end are read in turn.

FFmpeg demuxes and decodes. This module does only what FFmpeg gets wrong or does not report:

- It finds where each container ends. FFmpeg passes over a second MP4, refuses a chained Ogg whose codec or
  rate changes, and takes a truncated file for a whole one.
- It reads a WAV's header. FFmpeg waits for 64 kB of a live WAV, and takes big-endian RIFX for little-endian.
"""

import contextlib
import itertools
import re
import struct
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from foretell.api.errors import InputError, OverloadedError
from foretell.media import mp4
from foretell.media.convert import check_shape
from foretell.media.ffmpeg import SIZE_SLACK, declared_end, open_container
from foretell.media.pcm import SAMPLE_BYTES, Block, PcmDecoder
from foretell.media.reader import FileReader, Reader
from foretell.media.timeline import Timeline
from foretell.media.track import Track

MAX_SPOOL_BYTES = 1 << 30
_MAX_TRAILING_BYTES = 4096
"""More than this after the end of a container is unlikely to be padding or a tag."""
_MAX_WAV_FORMAT_BYTES = 18 + 0xFFFF
_WAV_READ_BYTES = 1 << 18  # Smaller blocks cost more to mix down.
_SIGNATURES = {
    "wav": rb"(RIFF|RIFX|RF64|BW64)....WAVE",
    "ogg": rb"OggS\0[\2\6]",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "flac": rb"fLaC",
    "aiff": rb"FORM....AIF",
    "caf": rb"caff",
    "wv": rb"wvpk",
    "ape": rb"MAC ",
}
"""Formats that are opened by name. FFmpeg's probe waits for 2 kB, which can be seconds of live speech."""
_XING = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{11,34}?(?:Xing|Info)\0\0\0[^\0](.{4})", re.DOTALL)
"""The Xing header with which an MP3 may begin. The group is the number of frames in the file."""


def decode_container(
    reader: Reader, timeline: Timeline, track: int | None, demuxer: str | None = None
) -> Generator[Block, None, None]:
    """Decode to the end. While `reader` waits for bytes, `timeline` has the audio decoded so far."""
    demuxer = demuxer or _demuxer(reader)
    if not reader.peek(1):
        raise InputError("the audio is empty: it holds no samples")
    decoder = _Decoder(timeline, track)
    while True:
        start = reader.position
        yield from decoder.decode(reader, demuxer)
        if reader.position <= start or not (demuxer := _demuxer(reader)):
            break
    if len(reader.peek(_MAX_TRAILING_BYTES)) == _MAX_TRAILING_BYTES:
        timeline.warn("the input goes on after the end that its header gives; the rest is ignored")


def _demuxer(reader: Reader) -> str | None:
    """Skip ID3 tags. Return FFmpeg's name for the container after them, or None to have FFmpeg probe."""
    # A tag's cover art can be larger than any probe, and FFmpeg then takes whatever follows it for MP3.
    while len(head := reader.peek(12)) == 12 and head.startswith(b"ID3") and head[3] < 5:
        size = sum((byte & 127) << 7 * place for place, byte in enumerate(head[9:5:-1]))
        end = reader.position + size + (20 if head[5] & 16 else 10)
        reader.skip(end - reader.position)
        if reader.position < end:
            raise InputError("the audio is truncated: it ends inside its ID3 tag")
    if head.startswith(b"\xff") and _XING.match(reader.peek(48)):
        return "mp3"
    matches = (name for name, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return next(matches, "mov" if mp4.is_mp4(head) else None)


@dataclass(frozen=True)
class _Decoder:
    """Each method decodes one container, and leaves the reader at its end."""

    timeline: Timeline
    track: int | None

    def decode(self, reader: Reader, demuxer: str | None) -> Iterator[Block]:
        if demuxer == "wav":
            yield from self._wav(reader)
        elif demuxer == "ogg":
            yield from self._ogg(reader)
        elif reader.size is not None:
            yield from self._file(reader, reader.size, demuxer)
        elif demuxer in ("caf", "wv", "ape") or (demuxer == "mov" and not mp4.is_streamable(reader)):
            with _spooled(reader) as file:
                yield from decode_container(file, self.timeline, self.track, demuxer)
        elif demuxer == "mov":
            part = Reader(mp4.checked_bytes(reader))
            yield from self._demux(part, demuxer)
            part.skip(1 << 62)  # FFmpeg may stop before the last box.
        else:
            yield from self._demux(reader, demuxer)

    def _demux(self, reader: Reader, demuxer: str | None, end: int | None = None) -> Iterator[Block]:
        xing = _XING.match(reader.peek(48)) if demuxer == "mp3" else None
        with open_container(reader, demuxer, end=end) as container:
            track = Track(container, reader, self.timeline, self.track, probed=demuxer is None)
            self.timeline.note_duration(track.duration)
            yield from track.blocks(expected_packets=int.from_bytes(xing[1]) if xing else 0)

    def _file(self, reader: Reader, size: int, demuxer: str | None) -> Iterator[Block]:
        start = reader.position
        declared = declared_end(reader, demuxer)
        # Stop there only if another container follows: a recorder that crashed leaves too small a size.
        reader.seek(declared)
        end = declared if start < declared < size and _demuxer(reader) else size
        reader.seek(start)
        yield from self._demux(reader, demuxer, end)
        if declared > size + SIZE_SLACK:
            raise InputError("the audio is truncated: the file is shorter than its header says")
        reader.seek(end)

    def _wav(self, reader: Reader) -> Iterator[Block]:
        header, data_bytes, end = _read_wav_header(reader)
        with open_container(Reader([header]), "wav") as container:
            codec = Track(container, reader, self.timeline, self.track, probed=False).codec
            rate, channels, layout = codec.sample_rate, codec.layout.nb_channels, codec.layout.name
            encoding, byte_rate = codec.name.removeprefix("pcm_"), (codec.bit_rate or 0) / 8
        check_shape(rate, channels)
        size = data_bytes or (reader.size or reader.position) - reader.position
        self.timeline.note_duration(size / byte_rate if byte_rate else None)
        chunks = _read_wav_data(reader, data_bytes)
        if encoding in SAMPLE_BYTES:
            big_endian = header.startswith(b"RIFX")
            pcm = PcmDecoder(encoding.replace("le", "be") if big_endian else encoding, rate, channels, layout)
            for chunk in chunks:
                yield from pcm.decode(chunk)
        else:
            yield from self._demux(Reader(itertools.chain([header], chunks)), "wav")
        reader.skip(end - reader.position)

    def _ogg(self, reader: Reader) -> Iterator[Block]:
        if reader.size is not None and not reader.position:
            # Only the duration is wanted here. A fault is met again below, after the audio before it.
            with contextlib.suppress(InputError), open_container(reader, "ogg") as container:
                track = Track(container, reader, self.timeline, self.track, probed=False)
                self.timeline.note_duration(track.duration)
            reader.seek(0)
        yield from self._demux(Reader(_ogg_link(reader)), "ogg")


def _read_wav_header(reader: Reader) -> tuple[bytes, int | None, int]:
    """Read up to the first sample.

    Returns a header for FFmpeg with the same format and no length, the size of the samples if the writer knew
    it, and the position at which the file claims to end.
    """
    head = reader.read(12)
    magic, order = (b"RIFX", ">") if head.startswith(b"RIFX") else (b"RIFF", "<")
    file_end = reader.position - 4 + struct.unpack_from(f"{order}I", head, 4)[0]
    fmt, rf64_size = b"", None
    while True:
        name, size = struct.unpack(f"{order}4sI", chunk := _read_exactly(reader, 8))
        if name == b"data":
            break
        end = reader.position + size + size % 2
        if name == b"fmt " and size <= _MAX_WAV_FORMAT_BYTES:
            fmt = chunk + _read_exactly(reader, size + size % 2)
        elif name == b"ds64" and size >= 16:
            (rf64_size,) = struct.unpack("<8xQ", _read_exactly(reader, 16))
        reader.skip(end - reader.position)

    if rf64_size is not None:
        data_bytes = rf64_size if 0 < rf64_size < 1 << 62 else None
    elif size == 0:
        # Recorders write zero until they finish; a file that is really empty goes on to its tags.
        data_bytes = 0 if reader.peek(4) in (b"LIST", b"id3 ", b"ID3 ") else None
    else:
        # Programs that write to a pipe claim about 2 or 4 GiB.
        data_bytes = None if 0x7FFF0000 <= size <= 0x80000000 or size >= 0xFFFF0000 else size
    unknown = b"\xff" * 4
    return magic + unknown + b"WAVE" + fmt + b"data" + unknown, data_bytes, file_end


def _read_wav_data(reader: Reader, data_bytes: int | None) -> Iterator[bytes]:
    """The samples' bytes, as they arrive."""
    if data_bytes is None:
        yield from iter(reader.read_some, b"")
        return
    left = data_bytes
    while left and (data := reader.read_some(min(left, _WAV_READ_BYTES))):
        left -= len(data)
        yield data
    if left:
        raise InputError(
            f"the audio is truncated: its WAV header promises {data_bytes} bytes "
            f"of samples and {data_bytes - left} follow"
        )


def _read_exactly(reader: Reader, count: int) -> bytes:
    data = reader.read(count)
    if len(data) < count:
        raise InputError("the audio is truncated: it ends inside its WAV header")
    return data


def _ogg_link(reader: Reader) -> Iterator[bytes]:
    """The bytes of one link of a chained Ogg. FFmpeg would refuse a next link with another rate or codec."""
    in_body = False
    while header := reader.peek(27):
        if not header.startswith(b"OggS"):  # Damage or a tag, which FFmpeg passes over.
            yield reader.read((header + b"O").index(b"O", 1))
            continue
        first = bool(re.match(_SIGNATURES["ogg"], header))  # A link has one first page for each track.
        if first and in_body:
            return
        in_body = not first
        size = 27 + header[-1]
        size += sum(reader.peek(size)[27:])
        if len(page := reader.read(size)) == size:
            yield page
        elif reader.size is not None:  # A live stream may stop anywhere.
            raise InputError("the audio is truncated: it ends inside an Ogg page")


@contextlib.contextmanager
def _spooled(reader: Reader) -> Iterator[FileReader]:
    """The rest of a stream in a temporary file, for a format that needs seeking."""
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
