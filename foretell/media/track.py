"""Chooses an audio track of an open container, decodes it, and detects damage and truncation."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition

from foretell.api.errors import InputError
from foretell.media.ffmpeg import NOT_AUDIO, default_index, format_name
from foretell.media.pcm import Block
from foretell.media.reader import Reader
from foretell.media.timeline import Timeline

_MAX_BAD_PACKETS = 50
"""The most damaged packets in a row that become silence. That is about a second."""
_MAX_LOST_SECONDS = 5
"""The most silence for one run of damaged packets, whose stated durations may be damaged too."""
_MIN_MP3_PACKETS = 10
"""FFmpeg's probe can take raw samples for MP3. They then fail to decode within this many packets."""
_CLOCK_WRAP_SECONDS = dict.fromkeys(("mpegts", "mpeg"), 2**33 / 90_000) | dict.fromkeys(
    ("matroska", "mov", "ogg", "flv", "live_flv", "asf", "avi", "nut", "mxf", "wtv", "dhav"), math.inf
)
"""The formats that store timestamps, with the seconds after which they wrap. FFmpeg makes up the others'."""
_PRIMING_SECONDS = 0.5
"""A start less than this before 0 is the encoder's delay, which a player skips. Time then counts from 0."""
_PROGRAM_SECONDS = 10
"""An MPEG-TS track that is further than this from the audio belongs to a program with another clock."""
_MAX_LISTED_TRACKS = 32


class Track:
    """The audio track with this index, or else the default one, or else the first."""

    def __init__(
        self,
        container: InputContainer,
        reader: Reader,
        timeline: Timeline,
        index: int | None,
        *,
        probed: bool,
    ) -> None:
        """`probed` says that the format is FFmpeg's guess."""
        tracks = container.streams.audio
        if not tracks:
            raise InputError("the input has no audio track")
        if index is None:
            index = default_index(tracks)
            if len(tracks) > 1:
                timeline.warn(
                    f"audio track {index} was read; choose another with --audio-track, AudioFormat.track "
                    f"or the form field audio_track. The tracks are {_describe_tracks(tracks)}"
                )
        elif index >= len(tracks):
            raise InputError(f"there is no audio track {index}. The tracks are {_describe_tracks(tracks)}")
        self._stream = tracks[index]
        self.codec = self._stream.codec_context
        if self.codec is None:
            raise InputError("the audio's codec is not supported")
        self._container, self._reader, self._timeline = container, reader, timeline
        self._format = format_name(container)
        self._probed = probed
        self._packets = self._samples = 0
        self._lost: list[float] = []  # The seconds of each packet that has failed since the last good frame.
        self._failure: av.FFmpegError | None = None  # What stopped the decoding before the end.
        self._warned = False

    @property
    def duration(self) -> float | None:
        if self._stream.duration and (unit := self._stream.time_base):
            late = (self._stream.start_time or 0) * unit - (self._container.start_time or 0) / av.time_base
            return float(self._stream.duration * unit) + max(late, 0)
        return self._container.duration / av.time_base if self._container.duration else None

    def blocks(self, expected_packets: int) -> Iterator[Block]:
        """Decode onto the timeline, giving its blocks as they fill. An error comes after all good audio."""
        unit = float(self._stream.time_base or 0) if self._format in _CLOCK_WRAP_SECONDS else 0
        for frame in self._frames():
            if self._lost:
                yield from self._silence(frame)
            self._samples += frame.samples
            yield from self._timeline.add(frame, frame.pts * unit if unit and frame.pts is not None else None)
        yield from self._timeline.drain()
        if self._probed and not self._samples and (self._lost or self._failure):
            raise InputError(NOT_AUDIO) from self._failure
        if self._failure:
            raise InputError(f"the audio is corrupt: {self._failure.strerror}") from self._failure
        if self._is_truncated(expected_packets):
            raise InputError("the audio is truncated: part of it is missing")

    def _frames(self) -> Iterator[av.AudioFrame]:
        self.codec.thread_count = 1  # Frame threads hold audio back, and take cores from the model.
        for packet in self._demux():
            self._packets += 1
            try:
                yield from self._decode(packet)
            except av.FFmpegError as error:
                if self._probed and self._format == "mp3" and self._packets <= _MIN_MP3_PACKETS:
                    raise InputError(NOT_AUDIO) from error
                self._lost.append(float((packet.duration or 0) * (packet.time_base or 0)))
                if len(self._lost) > _MAX_BAD_PACKETS:
                    self._failure = error
                    return
        with contextlib.suppress(av.FFmpegError):
            yield from self.codec.decode(None)  # The frames that the codec still holds.

    def _decode(self, packet: "av.Packet[av.AudioStream]") -> list[av.AudioFrame]:
        try:
            return self.codec.decode(packet)
        except av.FFmpegError:
            # FFmpeg 7, in PyAV 15, refuses a FLAC file's last frame if an ID3v1 tag follows it.
            if self._format == "flac" and bytes(packet)[-128:].startswith(b"TAG"):
                return self.codec.decode(av.Packet(bytes(packet)[:-128]))
            raise

    def _demux(self) -> Iterator["av.Packet[av.AudioStream]"]:
        try:
            packets = self._container.demux()
            for packet in itertools.chain(self._first_packet(packets), packets):
                if packet.size and packet.stream.index == self._stream.index:
                    yield packet
        except av.FFmpegError as error:
            if self._reader.ended:  # The input stops inside a packet.
                self._lost.append(0.0)
            else:
                self._failure = error
        except IndexError:
            pass  # PyAV may raise this after the last packet, if a track appeared in mid-file.

    def _first_packet(self, packets: Iterator["av.Packet[Any]"]) -> Iterator["av.Packet[Any]"]:
        """Read up to the audio, and start the clock at the earliest time of any sound or moving picture.

        FFmpeg's own start time covers only the packets that it has probed, which are few in a live stream.
        """
        streams = [*self._container.streams.audio, *self._container.streams.video]
        streams = [s for s in streams if s.time_base and not s.disposition & Disposition.attached_pic]
        units = {stream.index: float(stream.time_base or 0) for stream in streams}
        first = {s.index: s.start_time * units[s.index] for s in streams if s.start_time is not None}
        last = dict(first)
        for packet in packets:
            index = packet.stream.index
            if index in units and packet.pts is not None:
                last[index] = packet.pts * units[index]
                first.setdefault(index, last[index])
            if index == self._stream.index and packet.size:
                if self._format == "mpegts" and index in last:
                    first = {
                        n: at for n, at in first.items() if abs(last[n] - last[index]) < _PROGRAM_SECONDS
                    }
                start = min(first.values(), default=0.0)
                origin = 0.0 if -_PRIMING_SECONDS < start < 0 else start
                self._timeline.set_clock(origin, _CLOCK_WRAP_SECONDS.get(self._format, math.inf))
                self._discard_other_tracks()
                yield packet
                return

    def _discard_other_tracks(self) -> None:
        """Have FFmpeg pass over their bytes. Older PyAV cannot ask for that, and reads them."""
        for stream in self._container.streams:
            if stream.index != self._stream.index and hasattr(stream, "discard"):
                stream.discard = type(stream.discard).all

    def _silence(self, like: av.AudioFrame) -> Iterator[Block]:
        """Silence in place of damaged packets, so that a glitch neither fails a file nor shifts its times."""
        if not self._warned:
            self._warned = True
            at = self._samples / max(like.sample_rate, 1)
            self._timeline.warn(f"the audio is damaged at {at:.1f} s; what cannot be decoded becomes silence")
        yield from self._timeline.skip(min(max(sum(self._lost), 0), _MAX_LOST_SECONDS), like)
        self._lost.clear()

    def _is_truncated(self, expected_packets: int) -> bool:
        if self._format == "mp3":
            # Tags at the end fail to decode, and encoders disagree on whether the header's frame counts.
            return self._packets < expected_packets - 1
        if self._format == "flac":
            # STREAMINFO has the number of samples in 36 bits, or 0 if the encoder did not know it.
            total = int.from_bytes((self.codec.extradata or b"")[13:18]) & (1 << 36) - 1
            return self._samples < total if total else bool(self._lost)
        return bool(self._lost) and self._reader.size is not None  # A live stream may stop anywhere.


def _describe_tracks(tracks: Sequence[av.AudioStream]) -> str:
    """Languages and titles come from the file, so they are quoted, with control characters escaped."""
    lines = []
    for index, track in enumerate(tracks[:_MAX_LISTED_TRACKS]):
        tags = {name.lower(): text for name, text in track.metadata.items()}
        texts = {"language": tags.get("language"), "title": tags.get("title") or tags.get("name")}
        facts = [f"{name} {text[:60]!r}" for name, text in texts.items() if text and text != "und"]
        codec = track.codec_context
        facts.append(codec.layout.name if codec and codec.layout.nb_channels else "unknown layout")
        lines.append(f"{index} ({', '.join(facts)})")
    return ", ".join(lines) + (f" and {len(tracks) - len(lines)} more" if len(tracks) > len(lines) else "")
