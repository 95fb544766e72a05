"""One attempt at an utterance, and the guard's checks on it."""

from dataclasses import dataclass

import numpy as np

from foretell.asr.alignment import Alignment
from foretell.asr.segmenter import FRAME_SECONDS, Utterance

_DROPPED_ENDING = 0.8  # seconds of speech after the last place that a token attended to
_SKIPPED = 2.0  # the same between two such places, or before the first
_UNSURE = -1.0  # Whisper's own threshold on the mean log-probability
_NO_SPEECH = 0.6  # and on the probability of no speech


@dataclass(frozen=True)
class Reading:
    utterance: Utterance
    language: str
    no_speech: float
    tokens: list[int]
    """The text, without the end token."""
    logprobs: list[float]
    """With the end token's, if it came."""
    ended: bool
    alignment: Alignment

    @property
    def mean_logprob(self) -> float:
        return sum(self.logprobs) / len(self.logprobs)

    @property
    def is_noise(self) -> bool:
        return self.no_speech > _NO_SPEECH and self.mean_logprob < _UNSURE

    @property
    def looped(self) -> bool:
        return not self.ended and ends_in_loop(self.tokens)

    def unheard(self) -> np.ndarray:
        """Seconds of speech before, between and after the places that the text attended to."""
        spoken = np.concatenate([[0], np.cumsum(self.utterance.voiced)]) * FRAME_SECONDS
        frames = np.sort(self.alignment.peaks[: len(self.tokens)] / FRAME_SECONDS).astype(int)
        return np.diff(spoken[np.concatenate([[0], frames.clip(max=len(spoken) - 1), [-1]])])

    @property
    def dropped_ending(self) -> bool:
        return bool(self.unheard()[-1] > _DROPPED_ENDING)

    @property
    def doubtful(self) -> bool:
        """Whether a fitted window may have spoiled it. The checks use attention, so they hold in any script."""
        return not self.ended or self.dropped_ending or bool(self.unheard().max() > _SKIPPED)


def ends_in_loop(tokens: list[int]) -> bool:
    """Whether the tokens end by repeating themselves for at least 12 tokens and one whole period.

    People repeat themselves too, so this is a reason to look again, never to cut.
    """
    last = len(tokens) - 1
    for period in range(1, len(tokens) // 2 + 1):
        if tokens[last] == tokens[last - period]:
            run = max(period, 12)
            if run + period <= len(tokens) and tokens[-run:] == tokens[-run - period : -period]:
                return True
    return False


def is_runaway(tokens: list[int], seconds: float) -> bool:
    """A loop that has gone on for longer than anyone could have spoken it."""
    return len(tokens) > 16 + 8 * seconds and ends_in_loop(tokens)
