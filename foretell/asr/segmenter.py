"""Cutting one channel into utterances. Every cut depends on the samples alone, never on how they arrived."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from foretell.api.options import SAMPLE_RATE
from foretell.asr.vad import FRAME, SILENT_FRAMES, VoiceDetector
from foretell.media.pcm import is_gap

FRAME_SECONDS = FRAME / SAMPLE_RATE

_ONSET, _OFFSET = 0.5, 0.35  # speech starts above the first probability and lasts while above the second
_SHORTEST = 4  # frames of speech; fewer are a click
_SEARCH = round(8 / FRAME_SECONDS)  # how far back a forced cut may go
_BLOCK = 16 * FRAME
_QUIET = 938 * FRAME  # 30 s: samples without an utterance after which the anchor moves on


@dataclass(frozen=True)
class Policy:
    pauses: tuple[tuple[float, float], ...]
    """(length of the utterance so far, the pause that ends it), in seconds, with straight lines between."""
    padding: float
    """The most silence kept on each side."""
    longest: float
    forgets: bool = False
    """Start afresh at each anchor, so that a stream that resumes there is cut as the unbroken one is."""

    @classmethod
    def live(cls, endpoint: float) -> "Policy":
        return cls(((12, endpoint), (20, min(endpoint, 0.15))), padding=0.4, longest=24, forgets=True)

    @classmethod
    def file(cls, fitted: bool) -> "Policy":
        """A fitted window makes short pieces cheap; a full one costs the same however little it holds."""
        if fitted:
            return cls(((6, 1.2), (12, 0.5), (22, 0.15)), padding=0.4, longest=27)
        return cls(((0, 5),), padding=2.5, longest=29.9)


@dataclass(frozen=True)
class Utterance:
    start: int
    """In samples from the start of the stream."""
    samples: np.ndarray
    probabilities: np.ndarray
    """Of speech, for each frame of `samples`."""
    voiced: np.ndarray
    """bool, for each frame."""
    after: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=np.float32))
    """The samples past its end that had been heard when the cut was decided."""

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
    def faint(self) -> bool:
        """Whether the detector was never sure (even single words reach 0.88), or heard under 0.2 s."""
        return bool(self.probabilities.max() < 0.85 or self.speech_seconds < 0.2)

    def quietest(self, first: int, last: int) -> int:
        """The best frame to cut at in `[first, last)`: the least voice-like and least loud."""
        loudness = self.samples[first * FRAME : last * FRAME].reshape(-1, FRAME).std(axis=1)
        scores = self.probabilities[first:last] + loudness / (loudness.mean() + 1e-9)
        return first + 1 + int(np.convolve(scores, np.ones(3), "valid").argmin())

    def tail(self, seconds: float) -> "Utterance":
        """What follows the best pause within 0.2 s of this time in the utterance."""
        frame, reach = int(seconds / FRAME_SECONDS), int(0.2 / FRAME_SECONDS)
        return self._from_frame(self.quietest(max(frame - reach, 0), frame + reach))

    def _from_frame(self, frame: int) -> "Utterance":
        cut = frame * FRAME
        return Utterance(
            self.start + cut, self.samples[cut:], self.probabilities[frame:], self.voiced[frame:]
        )

    def halves(self) -> list["Utterance"]:
        """Cut at the best pause near the middle. A half with no speech is left out."""
        frame = self.quietest(len(self.voiced) // 4, len(self.voiced) * 3 // 4)
        first = Utterance(
            self.start, self.samples[: frame * FRAME], self.probabilities[:frame], self.voiced[:frame]
        )
        return [half for half in (first, self._from_frame(frame)) if half.voiced.any()]


class Segmenter:
    def __init__(
        self,
        policy: Policy,
        start: int = 0,
        detector: Callable[[], Callable[[np.ndarray], np.ndarray]] = VoiceDetector,
    ) -> None:
        lengths = np.arange(int(policy.longest / FRAME_SECONDS) + 1) * FRAME_SECONDS
        knots = np.array(policy.pauses)
        self._pauses = (np.interp(lengths, knots[:, 0], knots[:, 1]) / FRAME_SECONDS).tolist()
        self._padding = int(policy.padding / FRAME_SECONDS)
        self._new_detector, self._forgets = detector, policy.forgets
        self._zeros = 0
        """How many exact zeros the audio ends in, at least."""
        self._skipped = 0
        """Zeros that come after `_samples`, and are cut only once sound follows them."""
        self._restart(start)

    def _restart(self, start: int) -> None:
        self._detect = self._new_detector()
        self.anchor = start
        """Where the last utterance ended, or a later place in a long silence."""
        self._start = start
        self._samples = np.zeros(0, dtype=np.float32)
        """From `_start` on: the open utterance, or the silence that may come to lead one."""
        self._probabilities: list[float] = []
        self._voiced: list[bool] = []
        self._spoken = 0
        """Frames up to and including the last voiced one."""

    @property
    def position(self) -> int:
        """The number of the next sample."""
        return self._start + len(self._samples) + self._skipped

    def current(self) -> Utterance | None:
        """The open utterance so far, once it holds enough speech to be sure of a final."""
        return self._head(len(self._voiced)) if sum(self._voiced) >= _SHORTEST else None

    def push(self, samples: np.ndarray) -> list[Utterance]:
        """The utterances that these samples complete. Exact zeros take little time however many they are."""
        if not is_gap(samples) and samples.any():
            return self._catch_up() + self._push(samples)
        utterances: list[Utterance] = []
        while len(samples) and (self._spoken or self._zeros <= (self._padding + SILENT_FRAMES + 1) * FRAME):
            zeros, samples = samples[:_BLOCK], samples[_BLOCK:]
            self._zeros += len(zeros)
            utterances += self._push(zeros)
        # By now the state repeats every `_QUIET` samples, so passing over whole periods changes no cut.
        periods, self._skipped = divmod(self._skipped + len(samples), _QUIET)
        self._start += periods * _QUIET
        self.anchor += periods * _QUIET
        return utterances

    def _catch_up(self) -> list[Utterance]:
        skipped, self._skipped, self._zeros = self._skipped, 0, 0
        return self._push(np.zeros(skipped, dtype=np.float32)) if skipped else []

    def _push(self, samples: np.ndarray) -> list[Utterance]:
        self._samples, utterances = np.concatenate([self._samples, samples]), []
        while len(self._samples) >= (first := len(self._voiced) * FRAME) + FRAME:
            # A few frames at a time, since the detector hears again those that follow a fresh start.
            utterances += self._advance(
                self._samples[first:][: min(len(self._samples) - first, _BLOCK) // FRAME * FRAME]
            )
        return utterances

    def flush(self) -> list[Utterance]:
        """End the open utterance at the last sample, and go on as a new stream would."""
        utterances = self._catch_up()
        position, rest = self.position, self._samples[len(self._voiced) * FRAME :]
        utterances += self._advance(np.pad(rest, (0, -len(rest) % FRAME)), last=True)
        utterances += self._cut(min(self._spoken + self._padding, len(self._voiced)))
        self._restart(position)
        return utterances

    def _advance(self, frames: np.ndarray, *, last: bool = False) -> list[Utterance]:
        utterances: list[Utterance] = []
        for probability in self._detect(frames).tolist() if len(frames) else ():
            speaking = bool(self._voiced) and self._voiced[-1]
            self._probabilities.append(probability)
            self._voiced.append(probability >= (_OFFSET if speaking else _ONSET))
            length = len(self._voiced)
            if self._voiced[-1]:
                self._spoken = length
            pause, before = length - self._spoken, len(utterances)
            if not self._spoken:
                self._cut(max(length - self._padding, 0))
            elif pause >= self._pauses[self._spoken]:
                utterances += self._cut(self._spoken + min(self._padding, pause // 2))
            elif length + 1 >= len(self._pauses):
                utterances += self._cut(self._head(length).quietest(length - _SEARCH, length - 1))
            if len(utterances) > before or (not self._spoken and self._start - self.anchor >= _QUIET):
                self.anchor = self._start
                if self._forgets and not last:
                    rest = self._samples
                    self._restart(self._start)
                    self._samples = rest
                    break
        return utterances

    def _head(self, frames: int) -> Utterance:
        probabilities, voiced = np.array(self._probabilities[:frames]), np.array(self._voiced[:frames])
        heard = self._samples[: len(self._voiced) * FRAME].copy()
        return Utterance(self._start, heard[: frames * FRAME], probabilities, voiced, heard[frames * FRAME :])

    def _cut(self, frames: int) -> list[Utterance]:
        """Drop the first frames, and return them if they hold speech."""
        utterances = [self._head(frames)] if sum(self._voiced[:frames]) >= _SHORTEST else []
        self._start += frames * FRAME
        self._samples = self._samples[frames * FRAME :]
        del self._probabilities[:frames], self._voiced[:frames]
        self._spoken = max(self._spoken - frames, 0)
        return utterances
