"""Opens a container with FFmpeg, which may read the bytes that it is given and nothing else."""

import contextlib
import functools
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

from foretell.api.errors import InputError
from foretell.media import mp4
from foretell.media.reader import READ_BYTES, Reader

NOT_AUDIO = (
    "the input is not audio in a known format, or its first piece is missing; "
    "raw samples need their encoding to be named, and a playlist is not followed"
)
NOT_VIDEO = "the input is not a video in a known format"
SIZE_SLACK = 8
"""Some writers count the first eight bytes of a file in the size that those bytes give."""

_INDIRECT_FORMATS = frozenset(
    {"avisynth", "concat", "dash", "hls", "image2", "imf", "lavfi", "rtp", "rtsp", "sap", "sdp"}
    | {"vapoursynth", "vobsub", "webm_dash_manifest"}
)
"""Formats whose purpose is to name other files or addresses."""
_WEAK_SIGNATURE_FORMATS = frozenset({"ea_cdata"})
"""Raw speech often starts with these formats' short signatures by chance, and would be decoded to noise."""
_LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)
"""Before version 19, which has no such option, PyAV refuses a file whose tags are not UTF-8."""


@functools.cache
def _safe_options() -> dict[str, str]:
    decoders = set()
    for name in av.codecs_available:
        with contextlib.suppress(ValueError):  # An encoder only.
            if av.Codec(name, "r").type == "audio":
                decoders.add(name)
    # MP4 is never probed. It is opened by name, after `mp4` has checked its index.
    formats = av.formats_available - _INDIRECT_FORMATS - _WEAK_SIGNATURE_FORMATS - mp4.DEMUXER_NAMES
    return {
        # Every open of a file or URL passes this list, in nested demuxers too. No protocol has this name.
        "protocol_whitelist": "none",
        "format_whitelist": ",".join(formats),
        # Probing would otherwise decode pictures, of whatever size a header claims.
        "codec_whitelist": ",".join(decoders),
        # PyAV turns this on, and it holds packets back to infer timestamps that audio does not need.
        "fflags": "-genpts",
    }


class _File:
    """A `Reader` as a file for PyAV. It has no name, from which FFmpeg could derive a format or a path.

    PyAV prints and drops some exceptions from its callbacks, so they are kept here to be raised later.
    """

    def __init__(self, reader: Reader, end: int | None) -> None:
        self._reader = reader
        self._start, self._end = reader.position, reader.size if end is None else end
        self.failure: BaseException | None = None

    def read(self, count: int) -> bytes:
        if self._end is not None and self._end != self._reader.size:
            count = max(min(count, self._end - self._reader.position), 0)
        try:
            return b"" if self.failure else self._reader.read_some(count)
        except BaseException as error:
            self.failure = error
            return b""

    def seekable(self) -> bool:
        return self._reader.size is not None

    def tell(self) -> int:
        return self._reader.position - self._start

    def seek(self, offset: int, whence: int) -> int:
        try:
            origins = {io.SEEK_SET: self._start, io.SEEK_CUR: self._reader.position}
            position = offset + origins.get(whence, self._end or 0)
            if not self._start <= position < 1 << 62:
                return -1
            self._reader.seek(position)
            return self.tell()
        except BaseException as error:
            self.failure = error
            return -1


@contextlib.contextmanager
def open_container(
    reader: Reader, demuxer: str | None, kind: Literal["audio", "video"] = "audio", *, end: int | None = None
) -> Iterator[InputContainer]:
    """Open the bytes from the reader's position to `end`, or to the end of the input.

    If reading fails, FFmpeg sees the end of the input, and the failure is raised on leaving.
    """
    options = dict(_safe_options())
    if demuxer is not None:
        # These containers list their tracks in a header, so there is nothing to learn by reading ahead.
        options |= {"format_whitelist": demuxer, "probesize": "32", "analyzeduration": "1"}
    elif reader.size is None:
        options |= {"formatprobesize": "16384", "analyzeduration": "200000"}
    file = _File(reader, end)
    try:
        try:
            container = av.open(
                file,
                "r",
                format=demuxer,
                container_options=options,
                buffer_size=READ_BYTES,
                **_LENIENT_TAGS,
            )
        except av.FFmpegError as error:
            if demuxer is None:
                raise InputError(NOT_AUDIO if kind == "audio" else NOT_VIDEO) from error
            if reader.ended:
                raise InputError(
                    f"the {kind} is truncated or empty: it ends without a whole header, index or first frame"
                ) from error
            raise InputError(f"the {kind} is corrupt: its header cannot be read") from error
        with container:
            yield container
    except InputError:
        if file.failure is None:
            raise
    if file.failure is not None:
        raise file.failure


def format_name(container: InputContainer) -> str:
    """The first of FFmpeg's names for the format: `mov` for `mov,mp4,m4a`."""
    return container.format.name.partition(",")[0]


def default_index(tracks: Sequence[Stream]) -> int:
    """The position of the track that the file marks as its default, or else 0."""
    return next((n for n, track in enumerate(tracks) if track.disposition & Disposition.default), 0)


def declared_end(reader: Reader, demuxer: str | None) -> int:
    """The position at which a file claims to end. FFmpeg takes a file that is shorter for a whole one.

    Only MP4, Matroska, AIFF, CAF and AVI state it. Others give the start. This also checks an MP4's index.
    """
    start, head = reader.position, reader.peek(128)
    if demuxer == "mov":
        return mp4.check_file(reader)
    if demuxer == "caf":
        return _caf_end(reader)
    if head[:4] in (b"FORM", b"RIFF") and head[4:8] != b"\xff" * 4:
        size = int.from_bytes(head[4:8], "big" if head.startswith(b"FORM") else "little")
        return start + (size and size + 8)
    if segment := re.match(rb"\x1a\x45\xdf\xa3.*?\x18\x53\x80\x67(?=.{8})", head, re.DOTALL):
        # The size of Matroska's Segment element. Its leading zero bits give its width; all ones is unknown.
        width = 9 - head[segment.end()].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(head[segment.end() :][:width]) & unknown
        return start if size == unknown else start + segment.end() + width + size
    return start


def _caf_end(reader: Reader) -> int:
    """Where the next CAF file starts, found by skipping this one's chunks. If none follows, the start."""
    start = reader.position
    end = start + 8
    while end + 12 <= (reader.size or 0):
        reader.seek(end)
        header = reader.peek(12)  # a chunk's type and size; a size that is unknown is all ones
        if header.startswith(b"caff"):
            return end
        end += 12 + int.from_bytes(header[4:])
    return start
