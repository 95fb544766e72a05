"""Frozen, validated options."""

from dataclasses import dataclass
from typing import Literal, get_args

from foretell.api.errors import OptionError

SAMPLE_RATE = 16_000
"""Samples a second of the audio that speech models hear."""

MAX_CHANNELS = 32
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1_000, 768_000
MAX_PROMPT_CHARACTERS = 10_000

Precision = Literal["int8", "fp32", "bf16", "fp16"]
Encoding = Literal["container", "s16le", "f32le", "mulaw", "alaw"]
Task = Literal["transcribe", "translate"]
Window = Literal["fit", "full"]


def _check_choice(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        raise OptionError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise OptionError(f"{name} must be between {low} and {high}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Which model to load and how to run it. These belong to a process; a request cannot set them."""

    model: str | None = None
    """A hub name or a folder. None is the pipeline's default."""
    precision: Precision | None = None
    """None is int8 on a CPU, and bf16 on CUDA (fp16 where the card lacks it)."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    threads: int | None = None
    """CPU threads for the model. None is one for each core that the process may use."""

    def __post_init__(self) -> None:
        if self.precision is not None:
            _check_choice("precision", self.precision, Precision)
        if self.threads is not None:
            _check_range("threads", self.threads, 1, 1024)


@dataclass(frozen=True, kw_only=True)
class AudioFormat:
    """How to read a stream's bytes.

    `container` is anything that describes itself (WAV, Ogg, WebM, MP3...), and ignores the other two
    fields. The other encodings are raw interleaved samples.
    """

    encoding: Encoding = "container"
    sample_rate: int = SAMPLE_RATE
    channels: int = 1

    def __post_init__(self) -> None:
        _check_choice("encoding", self.encoding, Encoding)
        _check_range("sample_rate", self.sample_rate, MIN_SAMPLE_RATE, MAX_SAMPLE_RATE)
        _check_range("channels", self.channels, 1, MAX_CHANNELS)


@dataclass(frozen=True, kw_only=True)
class TranscribeOptions:
    """What one speech recognition request asks for."""

    languages: tuple[str, ...] = ()
    """Codes such as `en`. One fixes the language, several limit detection to them, none allows any."""
    task: Task = "transcribe"
    """`translate` writes English whatever is spoken."""
    prompt: str = ""
    """Text that the model takes as coming just before each utterance: names, spellings, style."""
    words: bool = False
    """Report each word's time and confidence."""
    window: Window = "fit"
    """`fit` encodes little more than the audio; `full` encodes Whisper's whole 30 s window."""
    retry: bool = True
    """Decode again when the text loops or stops before the speech does."""
    split_channels: bool = False
    """Transcribe each channel on its own instead of mixing them down."""
    endpoint_seconds: float = 0.6
    """The pause that ends a live utterance."""
    draft: str = "auto"
    """`auto`, `none` or the name of a drafter. Drafts change speed, not text."""
    seed: int = 0
    """Seeds the sampled retry that follows a repetition loop."""

    def __post_init__(self) -> None:
        if isinstance(self.languages, str):
            raise OptionError(f"languages must be a tuple of codes, such as ({self.languages!r},)")
        object.__setattr__(self, "languages", tuple(self.languages))
        _check_choice("task", self.task, Task)
        _check_choice("window", self.window, Window)
        _check_range("endpoint_seconds", self.endpoint_seconds, 0.1, 10)
        _check_range("seed", self.seed, 0, 2**32 - 1)
        _check_range("the prompt's length", len(self.prompt), 0, MAX_PROMPT_CHARACTERS)
