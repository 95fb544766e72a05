"""Speech generation: its options, what goes into a stream besides text, and what comes out."""

from dataclasses import dataclass, field
from typing import Literal

from foretell.api.errors import InputError, OptionError, check_text
from foretell.api.events import Flush, Stats
from foretell.api.options import MAX_SEED
from foretell.api.schema import RequestOptions, option

Outcome = Literal["complete", "interrupted", "refused", "runaway"]


@dataclass(frozen=True, kw_only=True)
class SpeakOptions(RequestOptions):
    """How to turn text into speech."""

    draft: Literal["auto", "none"] = option("auto", "`none` is plain sampling.")
    accept: Literal["exact", "groups"] | None = option(
        None,
        "`exact` keeps the model's distribution. `groups` also accepts drafts that sound alike: lossy.",
        unset="groups, where a trained drafter fits",
    )
    temperature: float | None = option(None, "Of sampling.", unset="the model's", ge=0.05, le=2)
    seed: int = option(0, "Seeds sampling.", ge=0, le=MAX_SEED)
    strict: bool = option(
        False,
        "Read all of the text first, and raise before any sound if a sentence would be refused.",
        flag=None,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.accept == "groups" and self.draft == "none":
            raise OptionError("accept 'groups' needs a draft, not draft 'none'")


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
        check_text("the text", item)
