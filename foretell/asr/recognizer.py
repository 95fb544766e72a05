"""The interface between a speech stream and a model family.

A `Recognizer` is a loaded model, a `RecognitionSession` is one stream's use of it, and an
`UtteranceDecoder` gives the partials and the final of one utterance in that stream.
"""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from foretell.api.events import Final, Segment, Word
from foretell.api.options import TranscribeOptions
from foretell.asr.fusion import Fusion
from foretell.asr.segmenter import SegmenterConfig, Utterance
from foretell.asr.segments import split_segments
from foretell.decoding.jobs import AwaitJobs, Job, Meter

_LM_CONTEXT_FINALS, _LM_CONTEXT_CHARACTERS = 2, 1_000


@dataclass(frozen=True)
class RecognitionResult:
    """An utterance's final text. Noise has no segments."""

    words: Sequence[Word] = ()
    segments: Sequence[Segment] = ()
    confidence: float = 0.0
    no_speech_prob: float | None = None
    """None if the model does not measure it."""
    language_probs: Mapping[str, float] = field(default_factory=dict)
    """From the audio alone, if the model detects the language."""
    model: str | None = None
    """The model that wrote it, if that is not the one which `ModelOptions.model` names."""
    broke_off: bool = False
    """There were signs, which the text does not show, that the speaker stopped within a sentence."""


def _mean_confidence(words: Sequence[Word]) -> float:
    return round(math.exp(sum(math.log(max(word.confidence, 1e-4)) for word in words) / len(words)), 4)


def result_from_words(words: Sequence[Word], language: str) -> RecognitionResult:
    """Group the words of a language that is written with spaces into segments."""
    segments = [
        Segment(
            text=" ".join(word.word for word in words[first:last]),
            start=words[first].start,
            end=words[last - 1].end,
            confidence=_mean_confidence(words[first:last]),
            language=language,
        )
        for first, last in split_segments(words)
    ]
    return RecognitionResult(words, segments, _mean_confidence(words)) if words else RecognitionResult()


@dataclass(frozen=True)
class UtteranceContext:
    """The neighbours of an utterance.

    A file's utterances are decoded concurrently. One that needs earlier text waits for it here, so that its
    result does not depend on which job finishes first.
    """

    finals: Sequence[Final]
    """The channel's latest finals that have text, oldest first. It grows as earlier jobs end."""
    previous_job: Future[Any] | None = None
    next_utterance: Utterance | None = None
    """Known only in a file."""

    def wait_for_finals(self) -> Job[Sequence[Final]]:
        """Return `finals` once every earlier utterance has its text. The caller must hold no KV memory."""
        if self.previous_job is not None:
            yield AwaitJobs([self.previous_job])
        return self.finals

    def wait_for_text(self) -> Job[str]:
        """Return the text just before this utterance, as context for a language model."""
        finals = list((yield from self.wait_for_finals()))
        return " ".join(final.text for final in finals[-_LM_CONTEXT_FINALS:])[-_LM_CONTEXT_CHARACTERS:]


class UtteranceDecoder(Protocol):
    """Each call gets the utterance from its first sample. A job may be cancelled at any yield."""

    def partial(self, utterance: Utterance) -> Job[tuple[str, str] | None]:
        """The settled and the tentative text of an utterance in progress, or None if nothing changed."""

    def final(self, utterance: Utterance, context: UtteranceContext) -> Job[RecognitionResult]:
        """The final text. It must not depend on whether or when `partial` ran."""


class RecognitionSession(Protocol):
    """One stream's options, checked against the model."""

    @property
    def segmenter_config(self) -> SegmenterConfig: ...

    @property
    def default_language(self) -> str:
        """The language of an empty final, when the channel has had no text yet."""

    @property
    def partial_interval(self) -> float:
        """The least seconds of new audio between two partials."""

    def start_utterance(self, finals: Sequence[Final], meter: Meter) -> UtteranceDecoder:
        """`finals` are the channel's latest finals that have text, oldest first."""


class Recognizer(Protocol):
    fusion: Fusion | None
    """The language model that rescores its hypotheses. It is set after loading."""

    @property
    def languages(self) -> Sequence[str]:
        """The codes that a request may choose among. Empty if the checkpoint does not say."""

    def open(self, options: TranscribeOptions, live: bool) -> RecognitionSession:
        """Start a session, on any thread. Raise `OptionError` for what this model cannot do."""
