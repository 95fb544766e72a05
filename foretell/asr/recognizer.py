"""What a speech stream needs from a model, whichever family it is of."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from foretell.api.events import Final, Segment, Word
from foretell.api.options import TranscribeOptions
from foretell.asr.segmenter import Policy, Utterance
from foretell.decoding.engine import Job, Meter

Earlier = Sequence[Future[Final | None]]
"""The channel's last few finals, oldest first. They may still be running."""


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

    def finish(self, utterance: Utterance, earlier: Earlier) -> Job[Recognized]:
        """The result must not depend on whether or when `revise` ran, which may have heard past this end."""


class Session(Protocol):
    """One stream's options, checked against the model."""

    @property
    def policy(self) -> Policy: ...

    @property
    def language(self) -> str:
        """The guess before anything is heard."""

    @property
    def pace(self) -> float:
        """The least seconds of new audio between two revisions."""

    def listen(self, language: str, meter: Meter) -> Listener:
        """`language` is that of the channel's last utterance."""


class Recognizer(Protocol):
    def open(self, options: TranscribeOptions, live: bool) -> Session:
        """Raise `OptionError` for what this model cannot do. Called off the engine's thread."""
