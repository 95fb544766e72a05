"""What a speech stream needs from a model, whichever family it is of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from foretell.api.events import Final, Segment, Word
from foretell.api.options import TranscribeOptions
from foretell.asr.context import Context
from foretell.asr.segmenter import Policy, Utterance
from foretell.decoding.engine import Job, Meter


@dataclass(frozen=True)
class Recognized:
    """An utterance's final text. Noise has no segments."""

    words: Sequence[Word] = ()
    segments: Sequence[Segment] = ()
    confidence: float = 0.0


class Listener(Protocol):
    """One utterance. Each call sees it from its first sample, and its jobs may be cancelled at any yield."""

    def revise(self, utterance: Utterance) -> Job[tuple[str, str] | None]:
        """The settled and the tentative text of an utterance that is still being spoken. None is no news."""

    def finish(self, utterance: Utterance, context: Context) -> Job[Recognized]:
        """The result must not depend on whether or when `revise` ran, which may have heard past this end."""


class Session(Protocol):
    """One stream's options, checked against the model."""

    @property
    def policy(self) -> Policy: ...

    @property
    def language(self) -> str:
        """The label of an empty final, when the channel has had no text yet."""

    @property
    def pace(self) -> float:
        """The least seconds of new audio between two revisions."""

    def listen(self, finals: Sequence[Final], meter: Meter) -> Listener:
        """`finals` are the channel's latest that have text, oldest first."""


class Recognizer(Protocol):
    def open(self, options: TranscribeOptions, live: bool) -> Session:
        """Raise `OptionError` for what this model cannot do. Called off the engine's thread."""
