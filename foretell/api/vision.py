"""Questions about pictures: their options, what goes into a stream, and what comes out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from foretell.api.errors import InputError, OptionError, UnavailableError, check_text
from foretell.api.events import Stats
from foretell.api.options import MAX_PROMPT_CHARACTERS, MAX_SEED, check_range
from foretell.api.schema import RequestOptions, option
from foretell.api.structure import MAX_GRAMMAR_CHARACTERS, schema_text

DEFAULT_PROMPT = "Describe this image."
ANSWER_FORMS = ("schema", "choices", "regex", "grammar")
"""The options that fix the form of an answer. At most one may be set."""
_STRUCTURED_TOKENS = 2048
_NOT_EMPTY = ("(?s).+", "at least one character")

Picture = Any
"""A path, a file's bytes, a Pillow image, a uint8 RGB array or a `RawFrame`."""
Role = Literal["system", "user", "assistant"]
Finish = Literal["end", "stop", "length", "cancelled"]
DraftVisual = Literal["gate", "full", "prune", "pool", "convolution", "resampler", "text", "attention"]


@dataclass(frozen=True, kw_only=True)
class DescribeOptions(RequestOptions):
    """How to answer a question about pictures."""

    max_tokens: int = option(
        256,
        "The most tokens in an answer.",
        unset=f"256, or {_STRUCTURED_TOKENS} with a schema or a grammar",
        ge=1,
        le=2**20,
    )
    tiles: int | None = option(
        None,
        "The most tiles that a picture is cut into, as the model's own processor cuts it. More see finer"
        " detail, and take longer.",
        unset="chosen from the picture's shape and text",
        ge=1,
        le=64,
    )
    merge_blank: bool = option(
        True, "In a picture of several tiles, merge blank patches and skip empty tiles. It is lossy."
    )
    keep_visual: float = option(
        1.0,
        "The share of each picture's tokens to encode and read. Under 1 is lossy, and unfit for small print.",
        gt=0,
        le=1,
    )
    temperature: float = option(0.0, "0 is greedy.", ge=0, le=100)
    top_k: int = option(0, "Sample among this many tokens. 0 keeps them all.", ge=0, le=2**31 - 1)
    top_p: float = option(1.0, "Sample among the likeliest tokens with this much probability.", gt=0, le=1)
    seed: int = option(0, "Seeds sampling.", ge=0, le=MAX_SEED)
    stop: tuple[str, ...] = option(
        (), "End the answer before this text.", pattern=("(?s).{1,256}", "1 to 256 characters"), max_items=16
    )
    schema: str | Mapping[str, Any] | type | None = option(
        None, "Answer in JSON that fits this JSON schema.", max_length=MAX_GRAMMAR_CHARACTERS
    )
    choices: tuple[str, ...] = option(
        (),
        "Answer with one of these, and give the probability of each.",
        pattern=("(?s).{1,256}", "1 to 256 characters"),
        max_items=1000,
        flag="--choice",
    )
    regex: str | None = option(
        None,
        "Answer with text that this regular expression matches.",
        max_length=MAX_GRAMMAR_CHARACTERS,
        pattern=_NOT_EMPTY,
    )
    grammar: str | None = option(
        None,
        "Answer with text that this grammar allows, in Lark or GBNF.",
        max_length=MAX_GRAMMAR_CHARACTERS,
        pattern=_NOT_EMPTY,
    )
    instruct: bool = option(True, "Add the schema's fields, or the choices, to the question.")
    logprobs: int | None = option(
        None, "Give each token's log-probability, and those of so many of the likeliest tokens.", ge=0, le=20
    )
    stop_loops: bool = option(True, "End a greedy answer, or a JSON value, that keeps repeating itself.")
    draft: Literal["auto", "none", "model-free", "eagle", "flash"] = option(
        "auto", "Drafts change speed, not text."
    )
    draft_visual: DraftVisual = option("gate", "What the trained drafter sees. It changes speed, not text.")
    min_change: float = option(
        0.02,
        "A tile of a video's frame counts as unchanged unless a square of 4 by 4 pixels differs by more,"
        " where black to white is 1. Above 0 is lossy.",
        ge=0,
        le=1,
    )

    def __post_init__(self) -> None:
        if self.schema is not None:
            object.__setattr__(self, "schema", schema_text(self.schema))
        super().__post_init__()
        object.__setattr__(self, "choices", tuple(dict.fromkeys(self.choices)))
        if len(forms := [name for name in ANSWER_FORMS if getattr(self, name) not in (None, ())]) > 1:
            raise OptionError(f"{forms[0]} and {forms[1]} cannot be used together")
        if self.temperature != 0:
            check_range("a temperature other than 0", self.temperature, 1e-6, 100)

    @property
    def token_limit(self) -> int:
        """`max_tokens`. Its default is higher under a schema or a grammar, where a cut answer is useless."""
        structured = self.schema is not None or self.grammar is not None
        return _STRUCTURED_TOKENS if structured and "max_tokens" not in self.explicit else self.max_tokens


@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    role: Role
    parts: tuple[str | Picture, ...]
    """Text and pictures, in order. A string is always text, so give a file as a `Path`."""

    def __post_init__(self) -> None:
        if self.role not in get_args(Role):
            raise OptionError(f"role must be one of {', '.join(get_args(Role))}, not {self.role!r}")
        parts = (self.parts,) if isinstance(self.parts, str) else self.parts
        if not isinstance(parts, tuple | list) or not parts:
            raise InputError("a message's parts must be a string, or a tuple of strings and pictures")
        object.__setattr__(self, "parts", tuple(parts))
        for part in self.parts:
            if isinstance(part, str):
                check_text("a prompt", part)

    @classmethod
    def about(cls, pictures: Picture | list[Picture] | tuple[Picture, ...], prompt: str) -> "Message":
        """A user's question about one picture or several. Here a string among `pictures` is a path."""
        listed = pictures if isinstance(pictures, list | tuple) else [pictures]
        if not listed:
            raise InputError("there is no picture to describe")
        check_text("a prompt", prompt)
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
        check_text("a prompt", self.text)
        check_range("a question's length", len(self.text), 0, MAX_PROMPT_CHARACTERS)
        check_range("a question's id", self.id, 0, 2**32 - 1)


@dataclass(frozen=True)
class Cancel:
    """Ends a question, if it is still open. Its answer so far comes back, marked `cancelled`."""

    id: int = 0

    def __post_init__(self) -> None:
        check_range("a question's id", self.id, 0, 2**32 - 1)


@dataclass(frozen=True, kw_only=True)
class Logprob:
    """A token, and its log-probability at temperature 1 among the tokens that were allowed."""

    token: str
    logprob: float
    utf8: bytes
    """The token's bytes. They may be part of a character, which `token` cannot show."""


@dataclass(frozen=True, kw_only=True)
class TokenLogprobs(Logprob):
    """A token of an answer."""

    top: tuple[Logprob, ...] = ()
    """The likeliest tokens at its place, best first."""


@dataclass(frozen=True, kw_only=True)
class Delta:
    """More of an answer. An answer's deltas add up to its text."""

    text: str
    question: int = 0
    logprobs: tuple[TokenLogprobs, ...] = ()
    """With the option `logprobs`, those of the tokens that start in this text."""


@dataclass(frozen=True, kw_only=True)
class Choice:
    text: str
    probability: float


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    finish: Finish = "end"
    """The model, a stop string or a `Cancel` ended it. `length` is `max_tokens`, the context or a loop."""
    prompt_tokens: int
    cached_tokens: int
    """The prompt's tokens that came from the prefix cache."""
    encoded_tiles: int
    """The tiles that went through the vision tower. Cached ones do not."""
    stats: Stats
    question: int = 0
    time: float = 0.0
    """In a video, the time of the frame that it is about."""
    choices: tuple[Choice, ...] = ()
    """The options' `choices`, in their order. The probabilities add up to 1."""
    logprobs: tuple[TokenLogprobs, ...] = ()
    """Those of all its deltas. One of `choices` counts as one token."""

    @property
    def looped(self) -> bool:
        """Whether it kept repeating itself, and so it, or a value of its JSON, was cut short."""
        return "repetition" in self.stats.lossy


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
