"""Decodes the audio track of an open container, and judges whether all of it was there."""

import logging
from collections.abc import Iterator

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard, Disposition

from foretell.api.errors import InputError
from foretell.media.ffmpeg import NOT_AUDIO
from foretell.media.frames import FrameBuffer
from foretell.media.pcm import Block
from foretell.media.reader import Reader

logger = logging.getLogger(__name__)

_MAX_BAD_PACKETS = 50
"""In a row: about a second."""
_MP3_PROOF_PACKETS = 10
"""Raw speech can pass for a few MP3 frames, and then for MP3 with FFmpeg's probe, but not for this many."""


class Track:
    """The default audio track, or the first."""

    def __init__(self, container: InputContainer, reader: Reader, *, probed: bool, packets: int = 0) -> None:
        """`probed` says that the format is FFmpeg's guess; `packets` is how many a header promised."""
        tracks = container.streams.audio
        if not tracks:
            raise InputError("the input has no audio track")
        self._stream = next((s for s in tracks if s.disposition & Disposition.default), tracks[0])
        if self._stream.codec_context is None:
            raise InputError("the audio's codec is not supported")
        for stream in container.streams:
            if stream.index != self._stream.index:
                stream.discard = Discard.all
        self._container = container
        self._reader = reader
        self._format = container.format.name.partition(",")[0]
        self._probed = probed
        self._promised_packets = packets
        self._packets = self._samples = 0
        self._bad_packets = 0
        self._lost_seconds = 0.0
        self._warned = False

    @property
    def duration(self) -> float | None:
        if self._stream.duration and self._stream.time_base:
            return float(self._stream.duration * self._stream.time_base)
        return self._container.duration / av.time_base if self._container.duration else None

    def blocks(self, frames: FrameBuffer) -> Iterator[Block]:
        """Decode into `frames`, giving its blocks as they fill."""
        codec = self._stream.codec_context
        codec.thread_count = 1  # Frame threads hold audio back, and take cores from the model.
        for packet in self._demux():
            try:
                decoded = codec.decode(packet)
            except av.FFmpegError as error:
                if self._probed and self._format == "mp3" and self._packets <= _MP3_PROOF_PACKETS:
                    frames.clear()
                    raise InputError(NOT_AUDIO) from error
                if packet is not None:
                    self._note_damage(packet, error)
                continue
            for frame in decoded:
                if self._bad_packets:
                    yield from frames.take()
                    yield self._silence(frame)
                self._samples += frame.samples
                yield from frames.add(frame)
        yield from frames.take()
        self._check_complete()

    def _demux(self) -> Iterator["av.Packet[av.AudioStream] | None"]:
        try:
            for packet in self._container.demux(self._stream):
                if packet.size:
                    self._packets += 1
                    yield packet
        except av.FFmpegError as error:
            if not self._reader.ended:
                raise self._corrupt(error) from error
            self._bad_packets += 1
        except IndexError:
            pass  # PyAV may raise this after the last packet, if a track appeared in mid-file.
        yield None  # Drains the codec.

    def _note_damage(self, packet: "av.Packet[av.AudioStream]", error: av.FFmpegError) -> None:
        self._bad_packets += 1
        self._lost_seconds += float((packet.duration or 0) * (packet.time_base or 0))
        if self._bad_packets > _MAX_BAD_PACKETS:
            raise self._corrupt(error) from error

    def _silence(self, like: av.AudioFrame) -> Block:
        """Stands in for damaged packets, so that a glitch neither fails a recording nor shifts its times."""
        if not self._warned:
            self._warned = True
            at = self._samples / max(like.sample_rate, 1)
            logger.warning("the audio is damaged at %.1f s; what cannot be decoded becomes silence", at)
        # The durations come from the input, so they are not trusted with memory.
        count = min(max(round(self._lost_seconds * like.sample_rate), 0), 1 << 16)
        self._bad_packets, self._lost_seconds = 0, 0.0
        return Block(np.zeros((like.layout.nb_channels, count), np.float32), like.sample_rate)

    def _corrupt(self, error: av.FFmpegError) -> InputError:
        if self._probed and not self._samples:
            return InputError(NOT_AUDIO)
        return InputError(f"the audio is corrupt: {error.strerror}")

    def _check_complete(self) -> None:
        if self._probed and self._bad_packets and not self._samples:
            raise InputError(NOT_AUDIO)
        is_file = self._reader.size is not None
        if self._format == "mp3":
            # Tags at the end fail to decode, and encoders disagree on whether the header's frame counts.
            cut = self._packets < self._promised_packets - 1
        elif self._format == "flac":
            stream_info = self._stream.codec_context.extradata or b""
            total = int.from_bytes(stream_info[13:18]) & (1 << 36) - 1
            cut = self._samples < total if total else self._bad_packets > 0
        elif self._format == "mov" and (is_file or self._stream.frames):  # A live MP4 counts no frames.
            index = self._stream.index_entries
            end = self._reader.size or self._reader.position
            cut = len(index) > 0 and index[-1].pos + index[-1].size > end
        else:
            cut = is_file and self._bad_packets > 0  # A live stream may stop anywhere.
        if cut:
            raise InputError("the audio is truncated: part of it is missing")
