"""Speech generation: its options, what goes into a stream besides text, and what comes out."""

from dataclasses import dataclass, field
from typing import Literal

from foretell.api.errors import InputError, OptionError
from foretell.api.events import Flush, Stats
from foretell.api.options import check_choice, check_range

SpeakDraft = Literal["auto", "none"]
Accept = Literal["exact", "groups"]
Outcome = Literal["complete", "interrupted", "refused", "runaway"]


@dataclass(frozen=True, kw_only=True)
class SpeakOptions:
    draft: SpeakDraft = "auto"
    accept: Accept | None = None
    """`exact` keeps the model's distribution. `groups` also accepts drafts that sound alike, and is lossy.
    None is `groups` where a trained drafter is in use."""
    temperature: float | None = None
    """None is the model's own."""
    seed: int = 0
    strict: bool = False
    """Read all of the text first, and raise before any sound if some sentence would be refused."""

    def __post_init__(self) -> None:
        check_choice("draft", self.draft, SpeakDraft)
        if self.accept is not None:
            check_choice("accept", self.accept, Accept)
        if self.accept == "groups" and self.draft == "none":
            raise OptionError("accept 'groups' needs a draft, not draft 'none'")
        if self.temperature is not None:
            check_range("temperature", self.temperature, 0.05, 2)
        if not isinstance(self.seed, int):
            raise OptionError(f"seed must be a whole number, not {self.seed!r}")
        check_range("seed", self.seed, 0, 2**32 - 1)


@dataclass(frozen=True)
class Interrupt:
    """Put among a stream's text to drop all of it that is not spoken yet, and leave the stream open."""


@dataclass(frozen=True, kw_only=True)
class Audio:
    pcm: bytes = field(repr=False)
    """Mono, 16 bits, little-endian. The pieces of a stream play end to end."""
    sample_rate: int


@dataclass(frozen=True, kw_only=True)
class Spoken:
    """Follows a sentence's audio. Every sentence gets one."""

    text: str
    """As it was given."""
    status: Outcome
    """A `refused` sentence has no audio. A `runaway` one was cut off, because the model did not stop."""
    error: str = ""
    stats: Stats = field(default_factory=Stats)


@dataclass(frozen=True)
class Interrupted:
    """The reply to an `Interrupt`. Audio before it belongs to the text that was dropped."""


SpeakInput = str | Flush | Interrupt
SpeakEvent = Audio | Spoken | Interrupted


def check_input(item: object) -> None:
    if not isinstance(item, SpeakInput):
        raise InputError(f"speech is made from str, Flush and Interrupt, not {type(item).__name__}")
    if isinstance(item, str):
        try:
            item.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start}") from error
