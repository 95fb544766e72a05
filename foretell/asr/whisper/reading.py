"""One attempt at an utterance, and the guard's checks on it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from foretell.asr.segmenter import FRAME_SECONDS, Utterance

# Seconds of speech under the end token, and under any one token. Sound readings of training speech stay
# below 0.45 and 0.9; one dropped word typically adds 0.5.
_DROPPED_ENDING, _SKIPPED = 0.45, 1.3
_UNSURE = -1.0  # Whisper's own threshold on the mean log-probability
NO_SPEECH = 0.6  # and on the probability of no speech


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
    starts: np.ndarray
    """When each token began, the end token too, in seconds from the start of the utterance."""
    score: float = 0.0
    """What a beam search ranked it by."""

    @property
    def mean_logprob(self) -> float:
        return sum(self.logprobs) / len(self.logprobs)

    @property
    def is_noise(self) -> bool:
        """Any one of these signs also comes with real speech, such as a single word. Two do not."""
        return sum((self.no_speech > NO_SPEECH, self.mean_logprob < _UNSURE, self.utterance.faint)) >= 2

    @property
    def looped(self) -> bool:
        return not self.ended and ends_in_loop(self.tokens)

    @cached_property
    def spans(self) -> list[float]:
        """Seconds of speech aligned to each token. The end token's is speech that the text does not cover."""
        spoken = np.concatenate([[0], np.cumsum(self.utterance.voiced)]) * FRAME_SECONDS
        frames = [*(self.starts / FRAME_SECONDS).astype(int), -1]
        spans: list[float] = np.diff(spoken[frames]).tolist()
        return spans

    @property
    def doubtful(self) -> bool:
        """Whether it looped, dropped its ending or skipped words. Attention tells, so any script will do."""
        return not self.ended or self.spans[-1] > _DROPPED_ENDING or max(self.spans) > _SKIPPED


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
