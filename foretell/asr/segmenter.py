"""Endpointing: cutting one channel into utterances at the pauses that the voice detector finds.

Every cut depends on the samples alone, or on their text, and never on how they were split into chunks.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from foretell.api.options import SAMPLE_RATE
from foretell.asr.vad import FRAME, SILENT_FRAMES, VoiceDetector
from foretell.media.pcm import is_gap

FRAME_SECONDS = FRAME / SAMPLE_RATE

_ONSET_THRESHOLD, _OFFSET_THRESHOLD = 0.5, 0.35  # speech starts above the first, and lasts above the second
_MIN_SPEECH_FRAMES = 4  # fewer are a click
_CUT_SEARCH_FRAMES = round(8 / FRAME_SECONDS)  # how far back a forced cut may go
_ABRUPT_FRAMES, _ADDED_FRAMES = 4, 10  # speech within the first of an edge is padded with the second
_BLOCK_SAMPLES = 16 * FRAME
_SILENCE_PERIOD = 938 * FRAME  # 30 s; the resume point moves on after each such stretch with no utterance


@dataclass(frozen=True)
class SegmenterConfig:
    pauses: tuple[tuple[float, float], ...]
    """Points to interpolate between, in seconds: (the utterance's length so far, the pause that ends it)."""
    padding: float
    """The most seconds of silence kept on each side."""
    max_seconds: float
    resets_vad: bool = False
    """Reset the voice detector at each resume point, so that a resumed stream is cut like an unbroken one."""
    trailing_padding: float = math.inf
    """The most silence kept after the speech, if less than `padding`. A final can start once it is over."""

    @classmethod
    def live(cls, endpoint: float) -> "SegmenterConfig":
        return cls(((12, endpoint), (20, min(endpoint, 0.15))), padding=0.4, max_seconds=24, resets_vad=True)

    @classmethod
    def file(cls, fitted: bool) -> "SegmenterConfig":
        """A `fitted` encoder costs less on short audio (see `whisper/audio.py`), so it gets shorter cuts."""
        if fitted:
            return cls(((6, 1.2), (12, 0.5), (22, 0.15)), padding=0.4, max_seconds=27)
        return cls(((0, 5),), padding=2.5, max_seconds=29.9)

    def for_turns(self) -> "SegmenterConfig":
        """The same, but a long utterance does not end at a shorter pause, which would be within a turn."""
        return replace(self, pauses=self.pauses[:1])


@dataclass(frozen=True)
class Utterance:
    start: int
    """In samples from the start of the stream."""
    samples: np.ndarray
    speech_probs: np.ndarray
    """The voice detector's probability for each frame of `samples`."""
    voiced: np.ndarray
    """For each frame, whether it counts as speech."""
    added: tuple[int, int] = (0, 0)
    """The frames of silence that `padded` put before and after the real audio."""

    @property
    def end(self) -> int:
        return self.start + len(self.samples)

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    @property
    def speech_seconds(self) -> float:
        return float(self.voiced.sum()) * FRAME_SECONDS

    @property
    def is_faint(self) -> bool:
        """Whether the detector was never sure (even single words reach 0.88), or found under 0.2 s."""
        return bool(self.speech_probs.max() < 0.85 or self.speech_seconds < 0.2)

    @property
    def is_brief(self) -> bool:
        """Whether no stretch of its speech lasts over 0.35 s, as with ticks, barks and single syllables."""
        edges = np.flatnonzero(np.diff(self.voiced, prepend=False, append=False))
        return bool((edges[1::2] - edges[::2]).max(initial=0) * FRAME_SECONDS <= 0.35)

    def trim_to_speech(self, start: float, end: float) -> tuple[float, float]:
        """From a span in the utterance to the stream's times of its voiced part, or of all if it has none."""
        first, offset = int(start / FRAME_SECONDS), self.start / SAMPLE_RATE
        if inside := (first + np.flatnonzero(self.voiced[first : math.ceil(end / FRAME_SECONDS)])).tolist():
            start, end = max(start, inside[0] * FRAME_SECONDS), min(end, (inside[-1] + 1) * FRAME_SECONDS)
        real = self.added[0] * FRAME_SECONDS, self.seconds - self.added[1] * FRAME_SECONDS
        start, end = np.clip([start, max(start, end)], *real).tolist()
        return round(offset + start, 3), round(offset + end, 3)

    def padded(self, frames: int | None = None) -> "Utterance":
        """With frames of silence at both edges or, by default, at each edge that cuts into speech.

        Parakeet writes nothing for about a quarter of short pieces of conversation that have no such silence.
        """
        edges = self.voiced[:_ABRUPT_FRAMES], self.voiced[-_ABRUPT_FRAMES:]
        before, after = (frames or _ADDED_FRAMES * int(edge.any()) for edge in edges)
        added = before, after
        samples = np.pad(self.samples, (before * FRAME, after * FRAME))
        speech_probs, voiced = np.pad(self.speech_probs, added), np.pad(self.voiced, added)
        return Utterance(self.start - before * FRAME, samples, speech_probs, voiced, added)

    def best_cut(self, first: int, last: int) -> int:
        """The best frame to cut at in `[first, last)`: the least voice-like and least loud."""
        loudness = self.samples[first * FRAME : last * FRAME].reshape(-1, FRAME).std(axis=1)
        scores = self.speech_probs[first:last] + loudness / (loudness.mean() + 1e-9)
        return first + 1 + int(np.convolve(scores, np.ones(3), "valid").argmin())

    def tail(self, seconds: float) -> "Utterance":
        """What follows the best pause within 0.2 s of this time in the utterance."""
        frame, reach = int(seconds / FRAME_SECONDS), int(0.2 / FRAME_SECONDS)
        return self._frames(self.best_cut(max(frame - reach, 0), frame + reach))

    def between(self, start: float, end: float) -> "Utterance":
        """Its part between two times, in seconds from the start of the stream."""
        times = np.clip(np.array([start, end]) - self.start / SAMPLE_RATE, 0, self.seconds)
        first, last = (times / FRAME_SECONDS).round().astype(int).tolist()
        return self._frames(first, last)

    def _frames(self, first: int, last: int | None = None) -> "Utterance":
        samples, frames = self.samples[first * FRAME : last and last * FRAME], slice(first, last)
        return Utterance(self.start + first * FRAME, samples, self.speech_probs[frames], self.voiced[frames])

    def halves(self) -> list["Utterance"]:
        """Cut at the best pause near the middle. A half with no speech is left out."""
        frame = self.best_cut(len(self.voiced) // 4, len(self.voiced) * 3 // 4)
        return [half for half in (self._frames(0, frame), self._frames(frame)) if half.voiced.any()]


class Segmenter:
    def __init__(
        self,
        config: SegmenterConfig,
        start: int = 0,
        detector: Callable[[], Callable[[np.ndarray], np.ndarray]] = VoiceDetector,
        least_pause: Callable[[Utterance], float] | None = None,
    ) -> None:
        """`least_pause` is asked once in each pause that would end an utterance. It returns seconds."""
        lengths = np.arange(int(config.max_seconds / FRAME_SECONDS) + 1) * FRAME_SECONDS
        knots = np.array(config.pauses)
        self._pauses = (np.interp(lengths, knots[:, 0], knots[:, 1]) / FRAME_SECONDS).tolist()
        self._padding = int(config.padding / FRAME_SECONDS)
        self._trailing_padding = int(min(config.padding, config.trailing_padding) / FRAME_SECONDS)
        self._new_detector, self._resets_vad = detector, config.resets_vad
        self._least_pause = least_pause
        self._zeros = 0
        """How many exact zeros the audio ends in, at least."""
        self._skipped = 0
        """Zeros that come after `_samples`. They are processed only once sound follows them."""
        self._restart(start)

    def _restart(self, start: int) -> None:
        self._detect = self._new_detector()
        self.resume_point = start
        """Where a broken stream may resume: the last utterance's end, or later in a long silence."""
        self._start = start
        self._samples = np.zeros(0, dtype=np.float32)
        """From `_start` on: the open utterance, or silence that may become the next one's padding."""
        self._speech_probs: list[float] = []
        self._voiced: list[bool] = []
        self._speech_end = 0
        """Frames up to and including the last voiced one."""
        self._demanded: float | None = None
        """The frames that `least_pause` has demanded of the present pause."""

    @property
    def position(self) -> int:
        """The number of the next sample."""
        return self._start + len(self._samples) + self._skipped

    @property
    def speech_end(self) -> int:
        """The sample at which the open utterance's speech has last stopped."""
        return self._start + self._speech_end * FRAME

    def pending(self) -> Utterance | None:
        """The utterance that the present pause will end if it lasts, once all of its samples have arrived."""
        frames = self._pause_cut()
        return self._utterance(frames) if frames <= len(self._voiced) and self._has_speech(frames) else None

    def current(self) -> Utterance | None:
        """The open utterance so far, once it holds enough speech to be sure of a final."""
        return self._utterance(len(self._voiced)) if self._has_speech(len(self._voiced)) else None

    def push(self, samples: np.ndarray) -> list[Utterance]:
        """The utterances that these samples complete."""
        return list(self.iter_push(samples))

    def iter_push(self, samples: np.ndarray) -> Iterator[Utterance]:
        """Each is given before any later audio is looked at. Exact zeros take little time, however many."""
        if not is_gap(samples) and samples.any():
            yield from self._push_skipped()
            yield from self._push(samples)
            return
        settling = (self._padding + SILENT_FRAMES + 1) * FRAME
        while len(samples) and (self._speech_end or self._zeros <= settling):
            zeros, samples = samples[:_BLOCK_SAMPLES], samples[_BLOCK_SAMPLES:]
            self._zeros += len(zeros)
            yield from self._push(zeros)
        # By now the state repeats every `_SILENCE_PERIOD` samples, so skipping whole periods changes no cut.
        periods, self._skipped = divmod(self._skipped + len(samples), _SILENCE_PERIOD)
        self._start += periods * _SILENCE_PERIOD
        self.resume_point += periods * _SILENCE_PERIOD

    def _push_skipped(self) -> Iterator[Utterance]:
        skipped, self._skipped, self._zeros = self._skipped, 0, 0
        if skipped:
            yield from self._push(np.zeros(skipped, dtype=np.float32))

    def _push(self, samples: np.ndarray) -> Iterator[Utterance]:
        self._samples = np.concatenate([self._samples, samples])
        while len(self._samples) >= (first := len(self._voiced) * FRAME) + FRAME:
            # Take a few frames at a time, because a reset runs the detector again on those after the cut.
            length = min(len(self._samples) - first, _BLOCK_SAMPLES) // FRAME * FRAME
            yield from self._process_frames(self._samples[first : first + length])

    def flush(self) -> list[Utterance]:
        """End the open utterance at the last sample, and go on as a new stream would."""
        utterances = list(self._push_skipped())
        position, rest = self.position, self._samples[len(self._voiced) * FRAME :]
        utterances += self._process_frames(np.pad(rest, (0, -len(rest) % FRAME)), last=True)
        utterances += self._cut(min(self._speech_end + self._trailing_padding, len(self._voiced)))
        self._restart(position)
        return utterances

    def _process_frames(self, frames: np.ndarray, *, last: bool = False) -> Iterator[Utterance]:
        for probability in self._detect(frames).tolist() if len(frames) else ():
            speaking = bool(self._voiced) and self._voiced[-1]
            self._speech_probs.append(probability)
            self._voiced.append(probability >= (_OFFSET_THRESHOLD if speaking else _ONSET_THRESHOLD))
            length, ended = len(self._voiced), list[Utterance]()
            if self._voiced[-1]:
                self._speech_end, self._demanded = length, None
            pause, is_full = length - self._speech_end, length + 1 >= len(self._pauses)
            if not self._speech_end:
                self._cut(max(length - self._padding, 0))
            elif pause >= self._pauses[self._speech_end] and (is_full or pause >= self._demanded_pause()):
                ended = self._cut(self._pause_cut())
            elif is_full:
                ended = self._cut(self._utterance(length).best_cut(length - _CUT_SEARCH_FRAMES, length - 1))
            yield from ended
            long_silence = not self._speech_end and self._start - self.resume_point >= _SILENCE_PERIOD
            if ended or long_silence:
                self.resume_point = self._start
                if self._resets_vad and not last:
                    rest = self._samples
                    self._restart(self._start)
                    self._samples = rest
                    break

    def _demanded_pause(self) -> float:
        if self._demanded is None and self._least_pause and (utterance := self.pending()):
            self._demanded = self._least_pause(utterance) / FRAME_SECONDS
        return self._demanded or 0.0

    def _pause_cut(self) -> int:
        """The frame at which a pause after the speech so far cuts: at most halfway through it."""
        return self._speech_end + min(self._trailing_padding, math.ceil(self._pauses[self._speech_end]) // 2)

    def _has_speech(self, frames: int) -> bool:
        return sum(self._voiced[:frames]) >= _MIN_SPEECH_FRAMES

    def _utterance(self, frames: int) -> Utterance:
        speech_probs, voiced = np.array(self._speech_probs[:frames]), np.array(self._voiced[:frames])
        return Utterance(self._start, self._samples[: frames * FRAME].copy(), speech_probs, voiced)

    def _cut(self, frames: int) -> list[Utterance]:
        """Drop the first frames, and return them if they hold speech."""
        utterances = [self._utterance(frames)] if self._has_speech(frames) else []
        self._start += frames * FRAME
        self._samples = self._samples[frames * FRAME :]
        del self._speech_probs[:frames], self._voiced[:frames]
        self._speech_end = max(self._speech_end - frames, 0)
        return utterances
