"""A stream's language: each utterance's detection, weighed against the languages that the stream has spoken.

Detection on one short or unclear utterance is often wrong, so the stream's earlier finals act as a prior.
A clear detection always stands, which is how a real change of language is followed.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from foretell.api.events import Final

_CLEAR_CONFIDENCE = 0.95  # no prior overrules a detection with this confidence
_MIN_SPEECH_SECONDS = 1.0  # Whisper calls almost any shorter sound English
_FULL_WEIGHT_SECONDS = 3.0  # a shorter final counts for less
_DECAY = 0.7  # what a final's weight is multiplied by with each later final

# A language with a prior of 1 has its probability multiplied by the first number. It also gets the second
# number times the detection's doubt, because an unclear detection can give the right language almost nothing.
_PRIOR_GAIN, _PRIOR_FLOOR = 10.0, 1.5

LanguagePrior = Mapping[str, float]
"""How established each language is in the stream, from 0 to 1."""


def split_tag(tag: str) -> list[str]:
    """A language tag's subtags, in lower case. The first is the language: `zh_TW` gives `zh` and `tw`."""
    return re.split("[-_]", tag.strip().lower())


@dataclass(frozen=True)
class Detection:
    """The model's language detection on one utterance, with no context."""

    probs: Mapping[str, float]
    """Of each language that the request allows."""
    speech_seconds: float
    no_speech_prob: float

    @property
    def language(self) -> str:
        return max(self.probs, key=self.probs.__getitem__)

    @property
    def confidence(self) -> float:
        """The likeliest language's probability, discounted if there was little speech."""
        return self.probs[self.language] * min(self.speech_seconds / _MIN_SPEECH_SECONDS, 1)

    @property
    def is_clear(self) -> bool:
        return len(self.probs) == 1 or self.confidence >= _CLEAR_CONFIDENCE

    def rank(self, prior: LanguagePrior) -> list[tuple[str, float]]:
        """Languages and their odds against the best one, best first."""
        if self.is_clear:
            return [(self.language, 1.0)]
        floor = _PRIOR_FLOOR * (1 - self.confidence)
        scores = [
            (language, probability + prior.get(language, 0) * (_PRIOR_GAIN * probability + floor))
            for language, probability in self.probs.items()
        ]
        scores.sort(key=lambda pair: -pair[1])
        return [(language, score / scores[0][1]) for language, score in scores]


def language_prior(finals: Sequence[Final], upcoming: Detection | None = None) -> LanguagePrior:
    """The prior from the stream's finals, oldest first, and in a file from the next utterance too.

    Text written in the wrong language has a low confidence, so a mistake adds little to the prior.
    """
    weights: dict[str, float] = {}
    for age, final in enumerate(reversed(finals)):
        length = min((final.end - final.start) / _FULL_WEIGHT_SECONDS, 1)
        weight = _DECAY**age * final.confidence**2 * length
        weights[final.language] = weights.get(final.language, 0) + weight
    if upcoming is not None:
        weights[upcoming.language] = weights.get(upcoming.language, 0) + upcoming.confidence**2
    most = max([1.0, *weights.values()])
    return {language: weight / most for language, weight in weights.items()}
