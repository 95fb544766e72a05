"""Chooses an audio track of an open container, decodes it, and detects damage and truncation."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition

from foretell.api.errors import InputError
from foretell.media.ffmpeg import NOT_AUDIO, discard_others
from foretell.media.pcm import Block
from foretell.media.reader import Reader
from foretell.media.timeline import Timeline

_MAX_BAD_PACKETS = 50
"""The most damaged packets in a row that become silence. That is about a second."""
_MIN_MP3_PACKETS = 10
"""Raw speech can pass for a few MP3 frames, and then for MP3 with FFmpeg's probe, but not for this many."""
_CLOCK_WRAP_SECONDS = dict.fromkeys(("mpegts", "mpeg"), 2**33 / 90_000) | dict.fromkeys(
    ("matroska", "mov", "ogg", "flv", "live_flv", "asf", "avi", "nut", "mxf", "wtv", "dhav"), math.inf
)
"""The formats that store timestamps, with the seconds after which they wrap. FFmpeg makes up the others'."""
_PRIMING_SECONDS = 0.5
"""A container that starts less than this before 0 does so for a codec's priming, and plays from 0."""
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
            index = next((n for n, s in enumerate(tracks) if s.disposition & Disposition.default), 0)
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
        self._format = container.format.name.partition(",")[0]
        self._probed = probed
        self._packets = self._samples = 0
        self._bad_packets = 0
        self._lost_seconds = 0.0
        self._warned = False

    @property
    def duration(self) -> float | None:
        if self._stream.duration and (unit := self._stream.time_base):
            late = (self._stream.start_time or 0) * unit - (self._container.start_time or 0) / av.time_base
            return float(self._stream.duration * unit) + max(late, 0)
        return self._container.duration / av.time_base if self._container.duration else None

    def blocks(self, expected_packets: int) -> Iterator[Block]:
        """Decode onto the timeline, giving its blocks as they fill."""
        self.codec.thread_count = 1  # Frame threads hold audio back, and take cores from the model.
        unit = float(self._stream.time_base or 0) if self._format in _CLOCK_WRAP_SECONDS else 0
        for packet in self._demux():
            try:
                decoded = self._decode(packet)
            except av.FFmpegError as error:
                if self._probed and self._format == "mp3" and self._packets <= _MIN_MP3_PACKETS:
                    self._timeline.clear()
                    raise InputError(NOT_AUDIO) from error
                if packet is not None:
                    self._note_damage(packet, error)
                continue
            for frame in decoded:
                time = frame.pts * unit if unit and frame.pts is not None else None
                if self._bad_packets:
                    yield from self._silence(frame)
                self._samples += frame.samples
                yield from self._timeline.add(frame, time)
        yield from self._timeline.drain()
        self._check_complete(expected_packets)

    def _decode(self, packet: "av.Packet[av.AudioStream] | None") -> list[av.AudioFrame]:
        try:
            return self.codec.decode(packet)
        except av.FFmpegError:
            # FFmpeg 7, in PyAV 15, refuses a FLAC file's last frame if an ID3v1 tag follows it.
            if self._format == "flac" and packet is not None and bytes(packet)[-128:].startswith(b"TAG"):
                return self.codec.decode(av.Packet(bytes(packet)[:-128]))
            raise

    def _demux(self) -> Iterator["av.Packet[av.AudioStream] | None"]:
        try:
            packets = self._container.demux()
            for packet in itertools.chain(self._first_packet(packets), packets):
                if packet.size and packet.stream.index == self._stream.index:
                    self._packets += 1
                    yield packet
        except av.FFmpegError as error:
            if not self._reader.ended:
                raise self._corrupt(error) from error
            self._bad_packets += 1
        except IndexError:
            pass  # PyAV may raise this after the last packet, if a track appeared in mid-file.
        yield None  # Drains the codec.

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
                discard_others(self._container, self._stream)
                yield packet
                return

    def _note_damage(self, packet: "av.Packet[av.AudioStream]", error: av.FFmpegError) -> None:
        self._bad_packets += 1
        self._lost_seconds += float((packet.duration or 0) * (packet.time_base or 0))
        if self._bad_packets > _MAX_BAD_PACKETS:
            raise self._corrupt(error) from error

    def _silence(self, like: av.AudioFrame) -> Iterator[Block]:
        """Silence in place of damaged packets, so that a glitch neither fails a file nor shifts its times."""
        if not self._warned:
            self._warned = True
            at = self._samples / max(like.sample_rate, 1)
            self._timeline.warn(f"the audio is damaged at {at:.1f} s; what cannot be decoded becomes silence")
        yield from self._timeline.skip(min(max(self._lost_seconds, 0), _MAX_BAD_PACKETS / 10), like)
        self._bad_packets, self._lost_seconds = 0, 0.0

    def _corrupt(self, error: av.FFmpegError) -> InputError:
        if self._probed and not self._samples:
            return InputError(NOT_AUDIO)
        return InputError(f"the audio is corrupt: {error.strerror}")

    def _check_complete(self, expected_packets: int) -> None:
        if self._probed and self._bad_packets and not self._samples:
            raise InputError(NOT_AUDIO)
        if self._format == "mp3":
            # Tags at the end fail to decode, and encoders disagree on whether the header's frame counts.
            truncated = self._packets < expected_packets - 1
        elif self._format == "flac":
            stream_info = self.codec.extradata or b""
            total = int.from_bytes(stream_info[13:18]) & (1 << 36) - 1
            truncated = self._samples < total if total else self._bad_packets > 0
        else:
            truncated = (
                self._reader.size is not None and self._bad_packets > 0
            )  # A live stream may stop anywhere.
        if truncated:
            raise InputError("the audio is truncated: part of it is missing")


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
