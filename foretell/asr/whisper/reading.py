"""One attempt at an utterance, and the guard's checks on it."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

import numpy as np

from foretell.asr.segmenter import FRAME_SECONDS, Utterance

# Seconds of speech under the end token, and under any one token. Sound readings of training speech stay
# below 0.45 and 0.9; one dropped word typically adds 0.5.
_DROPPED_ENDING, _STRETCHED, _SKIPPED = 0.45, 1.0, 1.3
_UNSURE = -1.0  # Whisper's own threshold on the mean log-probability
NO_SPEECH = 0.6  # and on the probability of no speech
# The fitted window gives noise a no-speech probability up to 0.25 lower than the full window does.
_MAYBE_NO_SPEECH = 0.15
_GARBLED, _INVENTED_NO_SPEECH = -1.5, 0.3
_UNENDED_NATS, _UNREAD_NATS = 20.0, 8.0  # what a text forfeits by looping, and for each second that it skips

_UNSPACED = r"\u0e00-\u109f\u3040-\u9fff"  # scripts with no spaces, in which each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_SPARE_LETTERS, _NUMBER_LETTERS = 4, 50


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
    def is_unsure(self) -> bool:
        return self.mean_logprob < _UNSURE

    @property
    def is_garbled(self) -> bool:
        return self.mean_logprob < _GARBLED

    @property
    def is_noise(self) -> bool:
        """Any one of these signs also comes with real speech, such as a single word. Two do not."""
        return sum((self.no_speech > NO_SPEECH, self.is_unsure, self.utterance.faint)) >= 2

    @property
    def may_be_noise(self) -> bool:
        """Whether the full window might call this noise, although the fitted one does not."""
        if self.is_unsure:
            return self.no_speech > _MAYBE_NO_SPEECH or self.is_garbled
        return self.utterance.faint and self.no_speech > 2 * _MAYBE_NO_SPEECH

    @property
    def is_invented(self) -> bool:
        """Text for a sound that may not be speech, and that is garbled or is stretched over the sound.

        This is what Whisper writes over music: "you", "Thanks for watching", or a subtitler's credit.
        """
        if self.no_speech > NO_SPEECH and max(self.spans) > _STRETCHED:
            return True
        return self.is_garbled and self.no_speech > _INVENTED_NO_SPEECH

    @property
    def evidence(self) -> float:
        """The text's log-probability, less a penalty for unread speech, which would otherwise be free."""
        unread = max(max(self.spans) - _SKIPPED, self.spans[-1] - _DROPPED_ENDING, 0)
        return sum(self.logprobs) - _UNREAD_NATS * unread - _UNENDED_NATS * (not self.ended)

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
    def drops_ending(self) -> bool:
        return self.ended and self.spans[-1] > _DROPPED_ENDING

    @property
    def doubtful(self) -> bool:
        """Whether it looped, dropped its ending or skipped words. Attention tells, so any script will do."""
        return not self.ended or self.drops_ending or max(self.spans) > _SKIPPED


def same_speech(plain: str, prompted: str) -> bool:
    """Whether a prompted text respells the plain one, with no speech left out and none made up."""
    before, after = (_WORD.findall(text.casefold()) for text in (plain, prompted))
    for _, a, b, c, d in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        old, new = "".join(before[a:b]), "".join(after[c:d])
        if any(map(str.isdigit, old + new)) and old and new and len(old) + len(new) < _NUMBER_LETTERS:
            continue  # a number in digits is far shorter than in words
        lost, gained = _length(old) - 1.5 * _length(new), _length(new) - 1.5 * _length(old)
        at_edge = a == 0 or b == len(before)
        if lost > (0 if at_edge else _SPARE_LETTERS) or gained > 3 * _SPARE_LETTERS:
            return False
    return True


def _length(word: str) -> int:
    return len(word.encode())  # a Chinese character is three bytes, and says as much as three letters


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
