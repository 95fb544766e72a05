"""What an utterance may know of the utterances around it, without depending on the order of their jobs."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from foretell.api.events import Final
from foretell.asr.segmenter import Utterance
from foretell.decoding.engine import AwaitJobs, Job

_TEXT_FINALS = 2  # finals that a language model reads as context
_TEXT_CHARACTERS = 1_000


@dataclass(frozen=True)
class Context:
    finals: Sequence[Final]
    """The channel's latest finals that have text, oldest first. It grows as earlier jobs end."""
    previous_job: Future[Any] | None = None
    next_utterance: Utterance | None = None
    """Known only in a file."""

    def wait_for_finals(self) -> Job[Sequence[Final]]:
        """`finals`, once every earlier utterance has its text. The caller must hold no KV memory."""
        if self.previous_job is not None:
            yield AwaitJobs([self.previous_job])
        return self.finals

    def wait_for_text(self) -> Job[str]:
        """The text just before this utterance."""
        finals = list((yield from self.wait_for_finals()))
        return " ".join(final.text for final in finals[-_TEXT_FINALS:])[-_TEXT_CHARACTERS:]
