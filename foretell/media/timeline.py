"""Places decoded frames on the container's clock. No sample is ever dropped: gaps are only added."""

import logging
import math
from collections.abc import Iterator

import av

from foretell.media.pcm import Block, frame_samples, gap

logger = logging.getLogger(__name__)

_BLOCK_SAMPLES = 1 << 16
"""Frames are joined into blocks this long. Single frames are too short to pay for NumPy calls on each."""
_JITTER_SECONDS = 0.1
"""Timestamps may run this far ahead of the samples before the difference counts as a gap."""
_RESET_SECONDS = 0.5
"""A longer step back is a clock that has been reset, as where two recordings are joined."""
_CONFIRM_SECONDS = 0.5
"""A jump is real once this much audio agrees with it. One wrong MPEG-TS timestamp covers a little less."""
_MAX_HELD_SECONDS = 5
_MAX_GAP_DAYS = 30
"""For all gaps together. It bounds the work that a few bytes of timestamps can ask for."""


class Timeline:
    """One input's audio in order, with its stated duration and the warnings about it.

    A frame's drift is its timestamp less the time that the samples before it add up to. When the drift
    jumps, frames are held back until those that follow show a real gap or reset, or a passing error.
    """

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.duration: float | None = None
        self._fifo = av.AudioFifo()
        self._shape: tuple[int, str, str] | None = None  # The rate, layout and sample type in the FIFO.
        self._held: list[tuple[av.AudioFrame, float]] = []  # With their drifts.
        self._held_seconds = self._gap_seconds = 0.0
        self.set_clock(0.0)

    def warn(self, message: str) -> None:
        if message not in self.warnings and len(self.warnings) < 10:
            self.warnings.append(message)
            logger.warning("%s", message)

    def note_duration(self, seconds: float | None) -> None:
        """Record the duration that a header states. Of several headers, the first counts."""
        self.duration = self.duration or seconds or None

    def set_clock(self, origin: float, wrap: float = math.inf) -> None:
        """Begin a container whose clock now reads `origin`, and goes back to 0 every `wrap` seconds."""
        self._expected, self._wrap, self._drift = origin, wrap, 0.0

    def add(self, frame: av.AudioFrame, time: float | None) -> Iterator[Block]:
        """Keep a frame with its timestamp, if it has one, and give the blocks that are complete."""
        last = self._held[-1][1] if self._held else self._drift
        drift = last if time is None else math.remainder(time - self._expected, self._wrap)
        seconds = frame.samples / max(frame.sample_rate, 1)
        self._expected += seconds
        if self._held and 0 < last < drift - _JITTER_SECONDS:  # A second gap confirms the first.
            yield from self._release(last)
            drift -= last
        if self._drift - _RESET_SECONDS <= drift <= _JITTER_SECONDS:
            yield from self._release(0.0)
            self._drift = drift
            yield from self._write(frame)
            return
        self._held.append((frame, drift))
        self._held_seconds += seconds
        # Packets that are stamped on arrival come late after a stall, and then catch up.
        steady = len(self._held) > 1 and drift > last - seconds / 2
        if self._held_seconds >= (min(abs(drift), _CONFIRM_SECONDS) if steady else _MAX_HELD_SECONDS):
            yield from self._release(drift)

    def skip(self, seconds: float, like: av.AudioFrame) -> Iterator[Block]:
        """Put silence in the place of audio that could not be decoded."""
        yield from self.drain()
        self._expected += seconds
        yield from self._gap(seconds, like)

    def take(self) -> Iterator[Block]:
        """Give the audio whose place is known."""
        if (frame := self._fifo.read()) is not None:
            yield Block(frame_samples(frame), frame.sample_rate, frame.layout.name)

    def drain(self) -> Iterator[Block]:
        """Give all of the audio, without waiting for the latest timestamp to be confirmed."""
        if self._held:
            yield from self._release(self._held[-1][1])
        yield from self.take()

    def _release(self, jump: float) -> Iterator[Block]:
        """Write the held frames after a jump of the clock, in seconds. A jump forward becomes silence."""
        held, self._held, self._held_seconds = self._held, [], 0.0
        if jump:
            self._expected, self._drift = self._expected + jump, 0.0
        if jump > 0:
            yield from self._gap(jump, held[0][0])
        for frame, _ in held:
            yield from self._write(frame)

    def _gap(self, seconds: float, like: av.AudioFrame) -> Iterator[Block]:
        yield from self.take()
        if self._gap_seconds + seconds > _MAX_GAP_DAYS * 86400:
            self.warn(f"the audio's timestamps leave over {_MAX_GAP_DAYS} days of gaps; the excess is closed")
            return
        self._gap_seconds += seconds
        yield Block(gap(like.layout.nb_channels, round(seconds * like.sample_rate)), like.sample_rate)

    def _write(self, frame: av.AudioFrame) -> Iterator[Block]:
        frame.pts = None  # The FIFO insists on timestamps without gaps.
        # PyAV 15 does not notice a new layout, and would copy the frame as if it had the old one.
        shape = (frame.sample_rate, frame.layout.name, frame.format.name)
        if shape != self._shape:
            yield from self.take()
            self._fifo, self._shape = av.AudioFifo(), shape
        self._fifo.write(frame)
        if self._fifo.samples >= _BLOCK_SAMPLES:
            yield from self.take()
