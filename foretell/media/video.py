"""Samples upright pictures from a video file, at intervals."""

import contextlib
import io
import logging
import math
import os
import struct
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO, cast

import av
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter
from PIL import Image

from foretell.api.errors import InputError, OptionError
from foretell.media import mp4
from foretell.media.ffmpeg import (
    NOT_VIDEO,
    SIZE_SLACK,
    declared_end,
    default_index,
    format_name,
    open_container,
)
from foretell.media.picture import MAX_PIXELS, check_size, flatten_alpha
from foretell.media.reader import FileReader, error_prefix, open_path

logger = logging.getLogger(__name__)

VideoSource = str | os.PathLike[str] | bytes

_CONTAINERS = {"mov", "matroska", "avi", "asf", "flv", "ogg", "mpeg", "mpegts", "mxf", "nut", "rm", "dv"}
_BARE_STREAMS = {"h264", "hevc", "obu", "m4v", "mpegvideo", "ivf", "yuv4mpegpipe"}
"""These and the containers are listed because FFmpeg also finds video in still pictures and in text."""
_HEAD_BYTES = 128
_HEIF_BRANDS = (b"mif1", b"msf1")
"""HEIC and AVIF pictures use MP4's container, and declare one of these."""
_TS_PACKET_BYTES = (188, 192, 204)
_MAX_BAD_PACKETS = 50
"""The most damaged packets in a row that are left out. That is about two seconds."""
_DEFAULT_FPS = Fraction(25)
_CLOCK_RESET_SECONDS = 1
"""A longer step back in time is a join between recordings, not a frame out of order."""
_TICKS_PER_SECOND = 10**6
"""An interval is taken as an exact fraction: in floats, 0.3 comes before three times 0.1."""
_MAX_INTERVAL = 1e12
_DURATION_FROM_START = {"mov", "mpegts", "mpeg", "ogg"}
"""Other containers count their duration from the zero of their clock."""
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""FFmpeg's own decoders of these codecs drop the alpha that WebM stores beside each frame."""


@dataclass(frozen=True)
class TimedFrame:
    """The picture on screen at `seconds`. It stands for the video until `end`."""

    seconds: float
    end: float
    picture: Image.Image


def is_video(source: VideoSource) -> bool:
    """It goes by content. A damaged MP4, or a truncated Matroska or AVI, counts: `read_frames` says why."""
    with contextlib.suppress(InputError, OSError):
        # Looking into a pipe would take bytes from whoever reads it next.
        if isinstance(source, str | os.PathLike) and not Path(source).is_file():
            return False
        with _open_file(source) as file:
            reader = FileReader(file)
            demuxer = _demuxer(reader)
            damaged = demuxer == "mov"
            with contextlib.suppress(InputError):
                damaged |= _check_length(reader, demuxer)
                with open_container(reader, demuxer, "video") as container:
                    damaged = False
                    _video_stream(container)
                    return True
            return damaged
    return False


def read_frames(source: VideoSource, interval: float) -> Generator[TimedFrame, None, None]:
    """The frame on screen at each multiple of `interval` seconds, decoded on demand.

    A frame that is on screen at several of those moments is given once. Faults in the input raise
    `InputError` from the iterator, after the frames that precede them. The file closes when the iterator
    ends, fails or is closed.
    """
    if not interval > 0:
        raise OptionError(f"interval must be a positive number of seconds, not {interval}")
    seconds = float(min(max(interval, 1 / _TICKS_PER_SECOND), _MAX_INTERVAL))
    return _read_frames(source, Fraction(seconds).limit_denominator(_TICKS_PER_SECOND))


def _read_frames(source: VideoSource, interval: Fraction) -> Generator[TimedFrame, None, None]:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    with _open_file(source) as file, error_prefix(name):
        if not file.seekable():
            raise InputError("a video must be a file, not a pipe")
        reader = FileReader(file)
        demuxer = _demuxer(reader)
        truncated = _check_length(reader, demuxer)
        # Opening decodes no picture. Only `_Track` does, with a limit on its size.
        with open_container(reader, demuxer, "video") as container:
            yield from _sample(_Track(container, reader, truncated=truncated), interval)


def _sample(track: "_Track", interval: Fraction) -> Iterator[TimedFrame]:
    # Each picture is held back until the next is chosen, or the video stops, as that gives its end.
    held, start, end = None, 0.0, 0.0
    sample_time = Fraction(0)
    failure = None
    try:
        for frame, until in track.frames():
            if sample_time < until:
                picture = track.picture(frame)
                if held is not None:
                    yield TimedFrame(start, float(sample_time), held)
                held, start = picture, float(sample_time)
                sample_time = math.ceil(until / interval) * interval
            end = float(until)
    except InputError as error:
        failure = error
    if held is not None:
        yield TimedFrame(start, end, held)
    if failure is not None:
        raise failure


def _open_file(source: VideoSource) -> BinaryIO:
    if isinstance(source, str | os.PathLike):
        return open_path(source)
    if not isinstance(source, bytes | bytearray | memoryview):
        raise InputError(f"a video must be a path or bytes, not {type(source).__name__}")
    return io.BytesIO(source)


def _demuxer(reader: FileReader) -> str | None:
    """FFmpeg identifies every format but MP4, whose index is checked before FFmpeg sees it."""
    head = reader.peek(_HEAD_BYTES)
    if not head:
        raise InputError("the video is empty: it has no bytes")
    if not mp4.is_mp4(head):
        return None
    if any(brand in head[: int.from_bytes(head[:4])] for brand in _HEIF_BRANDS):
        raise InputError(NOT_VIDEO)
    return "mov"


def _check_length(reader: FileReader, demuxer: str | None) -> bool:
    """Whether an MP4, AVI or Matroska file is truncated. Call it before FFmpeg sees an MP4's index."""
    head = reader.peek(12)
    if head[8:] == b"AVI ":
        return declared_end(reader, demuxer) > reader.size + SIZE_SLACK
    return not head.startswith((b"RIFF", b"FORM")) and declared_end(reader, demuxer) > reader.size


def _video_stream(container: InputContainer) -> av.VideoStream:
    """The default video track, or the first. Cover art is not one."""
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams:
        raise InputError("the input has no video track")
    if format_name(container) not in _CONTAINERS | _BARE_STREAMS:
        raise InputError(NOT_VIDEO)
    return streams[default_index(streams)]


def _decoder(stream: av.VideoStream) -> av.VideoCodecContext | None:
    own = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if own is None or not has_alpha or (name := _ALPHA_DECODERS.get(own.name)) not in av.codecs_available:
        return own
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(name, "r"))
    decoder.width, decoder.height = own.width, own.height
    return decoder


class _Track:
    """Decodes the video track of an open container, and detects damage and truncation."""

    def __init__(self, container: InputContainer, reader: FileReader, *, truncated: bool) -> None:
        """`truncated` says that the file is shorter than its header claims."""
        self._stream = _video_stream(container)
        if (codec := _decoder(self._stream)) is None:
            raise InputError("the video's codec is not supported")
        self._codec = codec
        if self._codec.width and self._codec.height:
            check_size(self._codec.width, self._codec.height, "video's frame")
        # A header may lie or be absent, so the decoder checks too, before it allocates a frame.
        self._codec.options = {"max_pixels": str(MAX_PIXELS)}
        self._codec.thread_count = 1  # Frame threads each hold a frame, and take cores from the model.
        self._container = container
        self._reader = reader
        self._truncated = truncated
        self._origin = Fraction(0)
        self._reformatter = VideoReformatter()

    def frames(self) -> Iterator[tuple[av.VideoFrame, Fraction]]:
        """Every frame, with the time when it leaves the screen: when the next comes, or the video ends."""
        shown, start, end = None, Fraction(0), Fraction(0)
        try:
            for frame, start, end in self._timed():  # noqa: B007
                if shown is not None:
                    yield shown, start
                shown = frame
        except InputError:
            if shown is not None:
                yield shown, end
            raise
        if shown is not None:
            stated = self._stated_end() - self._origin
            yield shown, stated if stated > start else end

    def _timed(self) -> Iterator[tuple[av.VideoFrame, Fraction, Fraction]]:
        """Every frame, with its start and its own end, on a clock that never runs backwards."""
        unit = self._stream.time_base or Fraction(0)
        origin, start, end = None, Fraction(0), Fraction(0)
        for frame in self._decode():
            # AVI stores no presentation times, and FFmpeg's guesses follow the order of decoding.
            ticks = frame.dts if format_name(self._container) == "avi" else frame.pts
            if ticks is None:
                start = end
            elif origin is None:
                origin = self._origin = self._clock_start(ticks * unit) - end
                start = ticks * unit - origin
            elif ticks * unit - origin < start - _CLOCK_RESET_SECONDS:
                origin, start = ticks * unit - end, end
            else:
                start = max(start, ticks * unit - origin)
            rate = self._codec.framerate or self._stream.guessed_rate or _DEFAULT_FPS
            end = start + (max(frame.duration or 0, 0) * unit or 1 / rate)
            yield frame, start, end

    def _clock_start(self, first_frame: Fraction) -> Fraction:
        """The timestamp that a player shows as 0: the first frame's, unless the sound starts earlier."""
        if format_name(self._container) == "avi":
            return first_frame
        sounds = self._container.streams.audio
        starts = [s.start_time * s.time_base for s in sounds if s.start_time is not None and s.time_base]
        # Sound before the clock's zero is its encoder's delay, which is not played.
        return min([first_frame, *(max(start, Fraction(0)) for start in starts)])

    def _stated_end(self) -> Fraction:
        """The timestamp at which the container says that its longest track ends, or 0."""
        container, kind = self._container, format_name(self._container)
        if kind not in _CONTAINERS or not container.duration:
            return Fraction(0)
        start = (container.start_time or 0) if kind in _DURATION_FROM_START else 0
        return Fraction(start + container.duration, av.time_base)

    def picture(self, frame: av.VideoFrame) -> Image.Image:
        """The frame as a player shows it. Pixels are made square by stretching, which loses nothing."""
        aspect = self._stream.sample_aspect_ratio or self._codec.sample_aspect_ratio or 1
        width, height = round(frame.width * max(aspect, 1)), round(frame.height / min(aspect, 1))
        check_size(width, height, "video's frame")
        transparent = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        try:
            pixels = self._reformatter.reformat(
                frame, width, height, "rgba" if transparent else "rgb24"
            ).to_ndarray()
        except av.FFmpegError as error:
            raise InputError(f"the video's colour format is not supported: {frame.format.name}") from error
        picture = Image.fromarray(pixels)
        if transparent:  # Screen recorders leave an unused alpha channel at 0.
            picture = flatten_alpha(picture) if pixels[..., 3].any() else picture.convert("RGB")
        for transpose in _transposes(frame):
            picture = picture.transpose(transpose)
        return picture

    def _decode(self) -> Iterator[av.VideoFrame]:
        count = bad_packets = 0
        warned = False
        for packet in self._demux():
            try:
                frames = self._codec.decode(packet)
            except av.FFmpegError:
                # Before the first frame there is no limit: a capture may start far from a key frame.
                bad_packets += 1
                if count and bad_packets > _MAX_BAD_PACKETS:
                    break
                continue
            if frames and packet is not None:
                if bad_packets and not warned:
                    warned = True
                    logger.warning("the video is damaged; frames that cannot be decoded are left out")
                bad_packets = 0
            count += len(frames)
            yield from frames
        if self._truncated or self._ends_early():
            raise InputError("the video is truncated: part of it is missing")
        if not count:
            raise InputError(
                f"the video is empty, corrupt or too large: it has no frame of at most {MAX_PIXELS:,} pixels "
                "that can be decoded"
            )
        if bad_packets:
            raise InputError("the video is truncated or corrupt: the rest of it cannot be decoded")

    def _demux(self) -> Iterator["av.Packet[av.VideoStream] | None"]:
        failure = None
        try:
            for packet in self._container.demux(self._stream):
                if packet.is_corrupt and self._reader.ended and format_name(self._container) != "mpegts":
                    self._truncated = True  # The file ends in this frame. A decoder would invent the rest.
                elif packet.size:
                    yield packet
        except av.FFmpegError as error:
            failure = error
        except IndexError:
            pass  # PyAV may raise this after the last packet, if a track appeared in mid-file.
        yield None  # Drains the codec.
        if failure is not None and not self._reader.ended:
            raise InputError(f"the video is corrupt: {failure.strerror}") from failure
        self._truncated |= failure is not None

    def _ends_early(self) -> bool:
        """A transport stream that stops inside a packet. FFmpeg takes that for a normal end."""
        return format_name(self._container) == "mpegts" and all(
            self._reader.size % n for n in _TS_PACKET_BYTES
        )


def _transposes(frame: av.VideoFrame) -> list[Image.Transpose]:
    """The display matrix to the nearest quarter turn. `frame.rotation` would lose a mirror image."""
    # `frame.side_data` makes a reference cycle, in which frames would pile up until the next collection.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return []
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))  # (x, y) is shown at (ax + cy, bx + dy).
    sideways = abs(b) > abs(a)
    steps = {
        Image.Transpose.TRANSPOSE: sideways,
        Image.Transpose.FLIP_LEFT_RIGHT: (c if sideways else a) < 0,
        Image.Transpose.FLIP_TOP_BOTTOM: (b if sideways else d) < 0,
    }
    return [transpose for transpose, needed in steps.items() if needed]
