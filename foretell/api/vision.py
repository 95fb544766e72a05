"""Questions about pictures: their options, what goes into a stream, and what comes out."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from foretell.api.errors import InputError, OptionError, UnavailableError
from foretell.api.events import Stats
from foretell.api.options import MAX_PROMPT_CHARACTERS, check_choice, check_range

DEFAULT_PROMPT = "Describe this image."
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256

Picture = Any
"""A path, a file's bytes, a Pillow image, a uint8 RGB array or a `RawFrame`."""
Role = Literal["system", "user", "assistant"]
Finish = Literal["end", "stop", "length", "cancelled"]
VisionDraft = Literal["auto", "none", "model-free", "eagle", "flash"]
DraftVisual = Literal["gate", "full", "prune", "pool", "convolution", "resampler", "text", "attention"]


@dataclass(frozen=True, kw_only=True)
class DescribeOptions:
    """How to answer a question about pictures."""

    max_tokens: int = 256
    tiles: int | None = None
    """The most tiles that a picture is cut into. None is 1 on a CPU, and the model's own number on CUDA."""
    keep_visual: float = 1.0
    """The share of each picture's tokens that the model reads. Under 1 is lossy."""
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    seed: int = 0
    stop: tuple[str, ...] = ()
    """The answer ends before the first of these."""
    draft: VisionDraft = "auto"
    """Drafts change speed, not text."""
    draft_visual: DraftVisual = "gate"
    """What the trained drafter sees of the pictures. This too changes speed, not text."""
    min_change: float = 0.02
    """In a video, a frame counts as the last one unless some small area differs by more than this share of
    the range from black to white. Above 0 is lossy."""

    def __post_init__(self) -> None:
        for name in ("max_tokens", "tiles", "top_k", "seed"):
            value = getattr(self, name)
            if not isinstance(value, int) and (name, value) != ("tiles", None):
                raise OptionError(f"{name} must be an integer, not {value!r}")
        check_range("max_tokens", self.max_tokens, 1, 2**20)
        if self.tiles is not None:
            check_range("tiles", self.tiles, 1, 64)
        for name in ("keep_visual", "top_p"):
            check_range(name, getattr(self, name), 0, 1)
            if getattr(self, name) == 0:
                raise OptionError(f"{name} must be above 0")
        if self.temperature != 0:
            check_range("a temperature other than 0", self.temperature, 1e-6, 100)
        check_range("top_k", self.top_k, 0, 2**31 - 1)
        check_range("seed", self.seed, 0, 2**32 - 1)
        if not isinstance(self.stop, tuple | list) or not all(isinstance(stop, str) for stop in self.stop):
            raise OptionError("stop must be a tuple of strings, such as ('.',)")
        object.__setattr__(self, "stop", tuple(self.stop))
        check_range("the number of stop strings", len(self.stop), 0, MAX_STOPS)
        for stop in self.stop:
            check_range("a stop string's length", len(stop), 1, MAX_STOP_CHARACTERS)
        check_choice("draft", self.draft, VisionDraft)
        check_choice("draft_visual", self.draft_visual, DraftVisual)
        check_range("min_change", self.min_change, 0, 1)


@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    role: Role
    parts: tuple[str | Picture, ...]
    """Text and pictures, in order. A string is always text, so give a file as a `Path`."""

    def __post_init__(self) -> None:
        check_choice("role", self.role, Role)
        parts = (self.parts,) if isinstance(self.parts, str) else self.parts
        if not isinstance(parts, tuple | list) or not parts:
            raise InputError("a message's parts must be a string, or a tuple of strings and pictures")
        object.__setattr__(self, "parts", tuple(parts))
        for part in self.parts:
            if isinstance(part, str):
                _check_text(part)

    @classmethod
    def about(cls, pictures: Picture | list[Picture] | tuple[Picture, ...], prompt: str) -> "Message":
        """A user's question about one picture or several. Here a string among `pictures` is a path."""
        listed = pictures if isinstance(pictures, list | tuple) else [pictures]
        if not listed:
            raise InputError("there is no picture to describe")
        _check_text(prompt)
        return cls("user", (*(Path(p) if isinstance(p, str) else p for p in listed), prompt))


@dataclass(frozen=True)
class Frame:
    """The camera's newest picture. It replaces the one before."""

    picture: Picture
    time: float = 0.0
    """On the sender's own clock. Answers echo it."""


@dataclass(frozen=True)
class Question:
    """Asked about the newest frame, or about the first if there is none yet."""

    text: str = DEFAULT_PROMPT
    id: int = 0
    """Answers echo it. A question replaces an open one with the same number."""
    repeat: bool = False
    """After each answer, ask again as soon as there is a newer frame."""

    def __post_init__(self) -> None:
        _check_text(self.text)
        check_range("a question's length", len(self.text), 0, MAX_PROMPT_CHARACTERS)
        check_range("a question's id", self.id, 0, 2**32 - 1)


@dataclass(frozen=True)
class Cancel:
    """Ends a question, if it is still open. Its answer so far comes back, marked `cancelled`."""

    id: int = 0

    def __post_init__(self) -> None:
        check_range("a question's id", self.id, 0, 2**32 - 1)


@dataclass(frozen=True, kw_only=True)
class Delta:
    """More of an answer. An answer's deltas add up to its text."""

    text: str
    question: int = 0


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    finish: Finish
    """The model ended it, a stop string came, it reached `max_tokens` or the context's end, or a `Cancel`."""
    prompt_tokens: int
    cached_tokens: int
    """Of the prompt, those that were not read again."""
    encoded_tiles: int
    """Those that went through the vision tower. Cached ones do not."""
    stats: Stats
    question: int = 0
    time: float = 0.0
    """In a video, that of the frame."""


@dataclass(frozen=True, kw_only=True)
class Refused:
    """In a video, takes the place of an answer that could not be given. The stream goes on."""

    error: str
    question: int = 0
    time: float = 0.0


VideoInput = Frame | Question | Cancel
VisionEvent = Delta | Answer | Refused


def answer_of(events: Iterable[Delta | Answer]) -> Answer:
    """Read a conversation's stream to its end."""
    for event in list(events):
        if isinstance(event, Answer):
            return event
    raise UnavailableError("the stream stopped before the end of the answer")


def _check_text(text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"a prompt must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"a prompt is not valid Unicode at character {error.start}") from error
