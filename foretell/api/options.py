"""The options of a model, of an audio stream and of speech recognition."""

import re
from dataclasses import dataclass
from numbers import Real
from typing import Literal

from foretell.api.errors import OptionError, check_text
from foretell.api.schema import Options, RequestOptions, option

SAMPLE_RATE = 16_000
"""The sample rate of the speech models' input."""

FINAL_MODEL = "nvidia/parakeet-tdt-0.6b-v3"
"""The second pass of the default recognizer."""

MAX_CHANNELS = 32
MAX_TRACK = 999
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1_000, 768_000
MAX_PROMPT_CHARACTERS = 10_000
MAX_SEED = 2**32 - 1
MAX_HOT_WORDS, MAX_HOT_WORD_CHARACTERS, MAX_HOT_WORD_WEIGHT = 1_000, 100, 10.0

Precision = Literal["int8", "fp32", "bf16", "fp16"]
Encoding = Literal["container", "s16le", "f32le", "mulaw", "alaw"]
Task = Literal["transcribe", "translate"]

_SAMPLE_BYTES = {"container": 0, "s16le": 2, "f32le": 4, "mulaw": 1, "alaw": 1}


def check_range(name: str, value: float, low: float, high: float) -> None:
    if not isinstance(value, Real) or not low <= value <= high:
        raise OptionError(f"{name} must be between {low} and {high}, not {value!r}")


def check_stream_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9._-]{1,64}", name)):
        raise OptionError(f"a stream's name is 1 to 64 of A-Z, a-z, 0-9, '.', '_' and '-', not {name!r:.80}")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Which model to load and how to run it. These belong to a process; a request cannot set them."""

    model: str | None = option(
        None, "A hub name, a folder or a file of weights.", is_path=True, metavar="NAME"
    )
    final_model: str | None = option(
        None,
        "A Parakeet, by hub name or folder, that writes a Whisper's finals in the languages that it knows.",
        unset=f"`{FINAL_MODEL}` if `model` is not set either, or else none",
        is_path=True,
        modalities=("asr",),
        metavar="NAME",
    )
    precision: Precision | None = option(
        None, "On a card that lacks bf16, the default is fp16.", unset="int8 on a CPU, bf16 on CUDA"
    )
    device: str = option("auto", "`auto`, `cpu`, `cuda` or `cuda:N`.", metavar="NAME")
    threads: int | None = option(
        None, "CPU threads for the model.", unset="one for each core that the process may use", ge=1, le=1024
    )
    drafter: str | None = option(
        None,
        "What `auto` drafts with: a file from `foretell train`, or a smaller Whisper.",
        is_path=True,
        modalities=("asr", "vlm", "tts"),
        flag="--draft",
    )
    voices: tuple[str, ...] = option(
        (),
        "More voices to load, for requests to choose from.",
        is_path=True,
        modalities=("tts",),
        metavar="NAMES",
        commas=True,
    )
    head: str | None = option(
        None,
        "For a CTC model, a file from `foretell train label-context` in place of the one in the package.",
        is_path=True,
        modalities=("asr",),
    )
    language_model: str | None = option(
        None,
        "A Llama-family model, by hub name or folder, that rescores the recognizer's hypotheses.",
        is_path=True,
        modalities=("asr",),
        flag="--lm",
        metavar="NAME",
    )


@dataclass(frozen=True, kw_only=True)
class AudioFormat(Options):
    """How to read a stream's bytes. A container ignores `sample_rate` and `channels`."""

    encoding: Encoding = option(
        "container", "`container` is any file that describes itself. The others are raw interleaved samples."
    )
    sample_rate: int = option(SAMPLE_RATE, "Of raw samples.", ge=MIN_SAMPLE_RATE, le=MAX_SAMPLE_RATE)
    channels: int = option(1, "Of raw samples.", ge=1, le=MAX_CHANNELS)
    track: int | None = option(
        None,
        "Which of a container's audio tracks to read.",
        unset="the one that it marks as the default",
        ge=0,
        le=MAX_TRACK,
        flag="--audio-track",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.track and self.encoding != "container":
            raise OptionError(f"raw samples have one audio track, so track {self.track} does not exist")

    @property
    def frame_bytes(self) -> int:
        """The size of one sample of every channel. 0 for a container."""
        return _SAMPLE_BYTES[self.encoding] * self.channels


@dataclass(frozen=True)
class HotWord:
    """A word or phrase to prefer where the speech sounds like it."""

    text: str
    weight: float = 1.0
    """1 is the tuned strength. More recovers more, and puts the word in more places where it was not said."""

    def __post_init__(self) -> None:
        check_text("a hot word", self.text, error=OptionError)
        check_range("a hot word's length", len(self.text.strip()), 1, MAX_HOT_WORD_CHARACTERS)
        check_range("a hot word's weight", self.weight, 0, MAX_HOT_WORD_WEIGHT)


@dataclass(frozen=True, kw_only=True)
class TranscribeOptions(RequestOptions):
    """What one speech recognition request asks for."""

    languages: tuple[str, ...] = option(
        (),
        "One code fixes the language. Several, as in `en,fr`, limit detection to them.",
        unset="any",
        pattern=(r"\s*[A-Za-z]{2,3}([-_]\S*)?\s*", "a code such as en"),
        flag="--language",
        metavar="CODES",
        commas=True,
    )
    task: Task = option("transcribe", "`translate` writes English, whatever is spoken.")
    prompt: str = option(
        "",
        "Names, spellings or a style, as text that comes just before each utterance.",
        max_length=MAX_PROMPT_CHARACTERS,
    )
    words: bool = option(False, "Report each word's time and confidence.")
    window: Literal["fit", "full"] = option(
        "fit", "Encode little more than the audio, or Whisper's whole 30 s."
    )
    retry: bool = option(True, "Decode again when the text loops or stops before the speech does.")
    always_check: bool = option(
        False, "With two passes, have Whisper check every final, even one of which Parakeet is sure."
    )
    split_channels: bool = option(False, "Transcribe each channel on its own instead of mixing them down.")
    endpoint_seconds: float = option(
        0.6, "Seconds of pause that end a live utterance.", ge=0.1, le=10, flag="--endpoint"
    )
    semantic_endpoint: bool = option(False, "Wait for a longer pause after words that sound unfinished.")
    max_endpoint_seconds: float = option(
        2.5, "That longer pause, in seconds.", ge=0.1, le=10, flag="--max-endpoint"
    )
    speech_events: bool = option(False, "Report when each live utterance starts, ahead of its words.")
    draft: Literal["auto", "none", "hypothesis", "hybrid"] = option("auto", "Drafts change speed, not text.")
    seed: int = option(0, "Seeds the sampled retry that follows a repetition loop.", ge=0, le=MAX_SEED)
    hot_words: tuple[HotWord, ...] = option((), "Words to prefer.", max_items=MAX_HOT_WORDS, flag=None)
    beam: int | None = option(
        None,
        "Hypotheses that the search keeps, at most 12 for Whisper. 1 is greedy, with no language model.",
        unset="the model's choice",
        ge=1,
        le=64,
    )
    fusion_seconds: float = option(
        1.0,
        "The time that a loaded language model may take over an utterance. 0 leaves it out.",
        ge=0,
        le=600,
    )
    label_context: bool = option(
        True, "Let a CTC model's trained head, if it has one, correct partials from their earlier labels."
    )
