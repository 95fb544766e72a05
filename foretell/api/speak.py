"""Speech generation: its options, what goes into a stream besides text, and what comes out."""

import math
from dataclasses import dataclass, field
from numbers import Real
from pathlib import PurePath
from typing import Literal

from foretell.api.errors import InputError, OptionError, check_text
from foretell.api.events import Flush, Stats
from foretell.api.options import MAX_SEED
from foretell.api.schema import RequestOptions, option

Outcome = Literal["complete", "interrupted", "refused", "runaway"]
SpeechEncoding = Literal["s16le", "mulaw", "alaw"]

OUTPUT_RATE, TELEPHONE_RATE = 24_000, 8_000
OPENAI_VOICES = (
    *("alloy", "echo", "nova", "onyx", "shimmer", "ash", "coral"),
    *("ballad", "sage", "verse", "marin", "cedar", "fable"),
)
"""They take the loaded voices in turn. With two loaded, the second gets most of OpenAI's male names."""


@dataclass(frozen=True, kw_only=True)
class SpeakOptions(RequestOptions):
    """How to turn text into speech."""

    voice: str | None = option(
        None,
        "A loaded voice, or one of OpenAI's names. `NAME#SPEAKER` picks one of a voice's speakers.",
        unset="the model",
        max_length=4096,
        metavar="NAME",
    )
    speed: float = option(1.0, "2 is twice as fast, at the same pitch.", ge=0.25, le=4)
    encoding: SpeechEncoding = option("s16le", "`mulaw` and `alaw` are G.711, for telephones.")
    sample_rate: int | None = option(
        None, "In Hz.", unset=f"{OUTPUT_RATE}, or {TELEPHONE_RATE} for G.711", ge=TELEPHONE_RATE, le=48_000
    )
    draft: Literal["auto", "none"] = option("auto", "`none` is plain sampling. Piper voices have no drafts.")
    accept: Literal["exact", "groups"] | None = option(
        None,
        "`exact` keeps the model's distribution. `groups` also accepts drafts that sound alike: lossy.",
        unset="exact",
    )
    temperature: float | None = option(
        None, "Of sampling. For a Piper voice, its noise scale.", unset="the model's", ge=0.05, le=2
    )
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

    @property
    def output_rate(self) -> int | None:
        """The sample rate that these options ask for. None leaves it to the voice."""
        return self.sample_rate or (None if self.encoding == "s16le" else TELEPHONE_RATE)


@dataclass(frozen=True)
class Interrupt:
    """Put among a stream's text to drop all of it that is not spoken yet, and leave the stream open."""

    played_seconds: float | None = None
    """How much audio the listener has played, of that since the stream's start or its last `Interrupted`."""


@dataclass(frozen=True, kw_only=True)
class Audio:
    pcm: bytes = field(repr=False)
    """Mono. The pieces of a stream play end to end."""
    sample_rate: int
    encoding: SpeechEncoding = "s16le"

    @property
    def seconds(self) -> float:
        return len(self.pcm) / (2 if self.encoding == "s16le" else 1) / self.sample_rate


@dataclass(frozen=True, kw_only=True)
class Spoken:
    """Follows a sentence's audio. It tells what was sent, and `Interrupted.heard` what was played."""

    text: str
    """As it was given."""
    status: Outcome
    """A `refused` sentence has no audio. A `runaway` one was cut off, because the model did not stop."""
    error: str = ""
    stats: Stats = field(default_factory=Stats)


@dataclass(frozen=True)
class Interrupted:
    """The reply to an `Interrupt`. Audio before it belongs to the text that was dropped."""

    heard: str | None = None
    """The text, as it was given, up to the last word that was played. None without `played_seconds`."""


SpeakInput = str | Flush | Interrupt
SpeakEvent = Audio | Spoken | Interrupted


def voice_name(model: str) -> str:
    """What requests call a loaded voice: the last part of its hub name or path, without a file's suffix."""
    return PurePath(model).name.removesuffix(".onnx").removesuffix(".safetensors")


def check_input(item: object) -> None:
    if not isinstance(item, SpeakInput):
        raise InputError(f"speech is made from str, Flush and Interrupt, not {type(item).__name__}")
    if isinstance(item, str):
        check_text("the text", item)
    played = item.played_seconds if isinstance(item, Interrupt) else None
    if played is not None and not (isinstance(played, Real) and 0 <= played < math.inf):
        raise InputError(f"played_seconds must be a finite number of at least 0, not {played!r:.80}")
