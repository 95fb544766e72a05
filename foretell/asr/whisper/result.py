"""The result of decoding an utterance once, and the guard: checks for hallucinated and dropped text.

The checks use the alignment between tokens and voiced audio, so they work in any script.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property

import numpy as np

from foretell.asr.segmenter import FRAME_SECONDS, Utterance

# Limits on the seconds of speech aligned to one token. In correct transcripts of training speech the end
# token stays below 0.45 and any other below 0.9. One dropped word typically adds 0.5.
_DROPPED_ENDING_SECONDS, _STRETCHED_SECONDS, _SKIPPED_SECONDS = 0.45, 1.0, 1.3

_LOGPROB_THRESHOLD, NO_SPEECH_THRESHOLD = -1.0, 0.6  # Whisper's own defaults
_GARBLED_LOGPROB, _BRIEF_LOGPROB, _HALLUCINATION_NO_SPEECH = -1.5, -0.5, 0.3
# The fitted window gives noise a no-speech probability up to 0.25 lower than the full window does.
_FITTED_NO_SPEECH = 0.15
_UNFINISHED_PENALTY, _SKIP_PENALTY = 20.0, 8.0  # nats; the second is for each second of skipped speech

_UNSPACED = r"\u0e00-\u109f\u3040-\u9fff"  # scripts with no spaces, in which each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_SPARE_LETTERS, _MAX_NUMBER_LETTERS = 4, 50


@dataclass(frozen=True)
class DecodingResult:
    utterance: Utterance
    language: str
    no_speech_prob: float
    tokens: list[int]
    """The text, without the end token."""
    logprobs: list[float]
    """Of each token, and of the end token if it came."""
    ended: bool
    """Whether the end token came."""
    token_starts: np.ndarray
    """When each token began, the end token too, in seconds from the start of the utterance."""
    score: float = 0.0
    """What a beam search ranked it by."""
    language_probs: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def speech_per_token(self) -> list[float]:
        """Seconds of speech aligned to each token. The end token's is speech that the text does not cover."""
        elapsed = np.concatenate([[0], np.cumsum(self.utterance.voiced)]) * FRAME_SECONDS
        frames = [*(self.token_starts / FRAME_SECONDS).astype(int), -1]
        seconds: list[float] = np.diff(elapsed[frames]).tolist()
        return seconds

    @property
    def avg_logprob(self) -> float:
        return sum(self.logprobs) / len(self.logprobs)

    @property
    def is_low_confidence(self) -> bool:
        return self.avg_logprob < _LOGPROB_THRESHOLD

    @property
    def is_garbled(self) -> bool:
        return self.avg_logprob < _GARBLED_LOGPROB

    @property
    def is_noise(self) -> bool:
        """Whether two of three signs of noise agree. Real speech, such as a single word, can show one."""
        signs = self.no_speech_prob > NO_SPEECH_THRESHOLD, self.is_low_confidence, self.utterance.is_faint
        return sum(signs) >= 2

    @property
    def may_be_noise(self) -> bool:
        """Whether the full window might call this noise, although the fitted one does not."""
        if self.is_low_confidence:
            return self.no_speech_prob > _FITTED_NO_SPEECH or self.is_garbled
        return self.utterance.is_faint and self.no_speech_prob > 2 * _FITTED_NO_SPEECH

    @property
    def is_hallucination(self) -> bool:
        """Whether the sound may not be speech, and the text does not fit it.

        This is what Whisper writes over music or a tick: "you", "Thank you", or a subtitler's credit.
        """
        if self.no_speech_prob > NO_SPEECH_THRESHOLD:
            guessed = self.utterance.is_brief and self.avg_logprob < _BRIEF_LOGPROB
            if guessed or max(self.speech_per_token) > _STRETCHED_SECONDS:
                return True
        return self.is_garbled and self.no_speech_prob > _HALLUCINATION_NO_SPEECH

    @property
    def looped(self) -> bool:
        return not self.ended and ends_in_loop(self.tokens)

    @property
    def drops_ending(self) -> bool:
        return self.ended and self.speech_per_token[-1] > _DROPPED_ENDING_SECONDS

    @property
    def is_incomplete(self) -> bool:
        """Whether it never ended, dropped its ending or skipped words."""
        return not self.ended or self.drops_ending or max(self.speech_per_token) > _SKIPPED_SECONDS

    @property
    def penalized_logprob(self) -> float:
        """The text's log-probability with a coverage penalty, without which skipping speech would be free."""
        seconds = self.speech_per_token
        skipped = max(max(seconds) - _SKIPPED_SECONDS, seconds[-1] - _DROPPED_ENDING_SECONDS, 0)
        return sum(self.logprobs) - _SKIP_PENALTY * skipped - _UNFINISHED_PENALTY * (not self.ended)


def same_speech(plain: str, prompted: str) -> bool:
    """Whether a prompted text only respells the plain one, with no speech left out and none made up."""
    before, after = (_WORD.findall(text.casefold()) for text in (plain, prompted))
    for _, a, b, c, d in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        old, new = "".join(before[a:b]), "".join(after[c:d])
        if any(map(str.isdigit, old + new)) and old and new and len(old) + len(new) < _MAX_NUMBER_LETTERS:
            continue  # a number in digits is far shorter than in words
        # Lengths are in bytes: a Chinese character has three, and says about as much as three letters.
        old_length, new_length = len(old.encode()), len(new.encode())
        lost, gained = old_length - 1.5 * new_length, new_length - 1.5 * old_length
        at_edge = a == 0 or b == len(before)
        if lost > (0 if at_edge else _SPARE_LETTERS) or gained > 3 * _SPARE_LETTERS:
            return False
    return True


def ends_in_loop(tokens: list[int]) -> bool:
    """Whether the tokens end by repeating themselves for at least 12 tokens and one whole period.

    People repeat themselves too, so this is a reason to decode again, and never a reason to cut the text.
    """
    last = len(tokens) - 1
    for period in range(1, len(tokens) // 2 + 1):
        if tokens[last] == tokens[last - period]:
            run = max(period, 12)
            if run + period <= len(tokens) and tokens[-run:] == tokens[-run - period : -period]:
                return True
    return False


def is_runaway(tokens: list[int], seconds: float) -> bool:
    """Whether the tokens end in a loop, and are more than anyone could speak in this time."""
    return len(tokens) > 16 + 8 * seconds and ends_in_loop(tokens)
