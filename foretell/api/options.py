"""Frozen, validated options."""

import re
from dataclasses import dataclass
from numbers import Real
from typing import Literal, get_args

from foretell.api.errors import OptionError

SAMPLE_RATE = 16_000
"""Samples a second of the audio that speech models hear."""

MAX_CHANNELS = 32
MAX_TRACK = 999
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1_000, 768_000
MAX_PROMPT_CHARACTERS = 10_000
MAX_BEAM = 64
MAX_HOT_WORDS, MAX_HOT_WORD_CHARACTERS, MAX_HOT_WORD_WEIGHT = 1_000, 100, 10.0

Precision = Literal["int8", "fp32", "bf16", "fp16"]
Encoding = Literal["container", "s16le", "f32le", "mulaw", "alaw"]
Task = Literal["transcribe", "translate"]
Window = Literal["fit", "full"]


def check_choice(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        raise OptionError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")


def check_range(name: str, value: float, low: float, high: float) -> None:
    if not isinstance(value, Real) or not low <= value <= high:
        raise OptionError(f"{name} must be between {low} and {high}, not {value!r}")


def check_stream_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9._-]{1,64}", name)):
        raise OptionError(f"a stream's name is 1 to 64 of A-Z, a-z, 0-9, '.', '_' and '-', not {name!r:.80}")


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
    drafter: str | None = None
    """A file from `foretell train`, or a smaller model of the same vocabulary, for `auto` to draft with."""
    head: str | None = None
    """For a CTC model, a file from `foretell train label-context` in place of the one in the package."""
    language_model: str | None = None
    """A Llama-family model, by hub name or folder, that helps to choose among a recognizer's hypotheses."""

    def __post_init__(self) -> None:
        if self.precision is not None:
            check_choice("precision", self.precision, Precision)
        if self.threads is not None:
            check_range("threads", self.threads, 1, 1024)


@dataclass(frozen=True, kw_only=True)
class AudioFormat:
    """How to read a stream's bytes.

    `container` is anything that describes itself (WAV, Ogg, WebM, MP3...), and ignores `sample_rate` and
    `channels`. The other encodings are raw interleaved samples.
    """

    encoding: Encoding = "container"
    sample_rate: int = SAMPLE_RATE
    channels: int = 1
    track: int | None = None
    """Which of a container's audio tracks to read, from 0. None is the one that it marks as the default."""

    def __post_init__(self) -> None:
        check_choice("encoding", self.encoding, Encoding)
        check_range("sample_rate", self.sample_rate, MIN_SAMPLE_RATE, MAX_SAMPLE_RATE)
        check_range("channels", self.channels, 1, MAX_CHANNELS)
        if self.track is not None:
            check_range("the audio track", self.track, 0, MAX_TRACK)
            if self.track and self.encoding != "container":
                raise OptionError(f"raw samples have one audio track, so track {self.track} does not exist")


@dataclass(frozen=True)
class HotWord:
    """A word or phrase to prefer where the speech sounds like it."""

    text: str
    weight: float = 1.0
    """1 is the tuned strength. More recovers more, and puts the word in more places where it was not said."""

    def __post_init__(self) -> None:
        check_range("a hot word's length", len(self.text.strip()), 1, MAX_HOT_WORD_CHARACTERS)
        check_range("a hot word's weight", self.weight, 0, MAX_HOT_WORD_WEIGHT)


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
    hot_words: tuple[HotWord, ...] = ()
    beam: int | None = None
    """Hypotheses that the search keeps; 1 is greedy. None leaves it to the model and the other options."""
    fusion_seconds: float = 1.0
    """The time that a loaded language model may take over an utterance. 0 leaves it out."""
    label_context: bool = True
    """Let a CTC model's trained head, if it has one, read the earlier labels of a live utterance."""

    def __post_init__(self) -> None:
        if isinstance(self.languages, str):
            raise OptionError(f"languages must be a tuple of codes, such as ({self.languages!r},)")
        object.__setattr__(self, "languages", tuple(self.languages))
        check_choice("task", self.task, Task)
        check_choice("window", self.window, Window)
        check_range("endpoint_seconds", self.endpoint_seconds, 0.1, 10)
        check_range("seed", self.seed, 0, 2**32 - 1)
        if isinstance(self.hot_words, str) or not all(isinstance(word, HotWord) for word in self.hot_words):
            raise OptionError("hot_words must be a tuple of HotWord, such as (HotWord('Foretell'),)")
        object.__setattr__(self, "hot_words", tuple(self.hot_words))
        check_range("the number of hot words", len(self.hot_words), 0, MAX_HOT_WORDS)
        if self.beam is not None:
            check_range("beam", self.beam, 1, MAX_BEAM)
        check_range("fusion_seconds", self.fusion_seconds, 0, 600)
        check_range("the prompt's length", len(self.prompt), 0, MAX_PROMPT_CHARACTERS)
