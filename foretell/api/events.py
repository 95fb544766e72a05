"""What goes into a stream besides bytes, and what comes out of it.

Times are seconds from the start of the audio, on its container's clock if it has one.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from foretell.api.errors import UnavailableError

T = TypeVar("T")


@dataclass(frozen=True)
class Flush:
    """Put among a stream's chunks to end the current utterance now and leave the stream open."""


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The cost of a result. Work done in a shared batch is split between those that shared it."""

    tokens: int = 0
    """Tokens generated, those of partials and retries included."""
    passes: int = 0
    """Forward passes of the target model's decoder."""
    decode_seconds: float = 0.0
    """Time spent drafting and verifying."""
    seconds: float = 0.0
    """Time spent on all work, from reading the input. Waiting is not work."""
    lossy: tuple[str, ...] = ()
    """Names of the features that acted and may have changed the answer."""

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(
            tokens=self.tokens + other.tokens,
            passes=self.passes + other.passes,
            decode_seconds=self.decode_seconds + other.decode_seconds,
            seconds=self.seconds + other.seconds,
            lossy=tuple(sorted({*self.lossy, *other.lossy})),
        )


def add_seconds(result: T, seconds: float) -> T:
    """Add to a result's `stats` the time that its caller spent opening the input, which no stream saw."""
    timed: Any = result
    return replace(timed, stats=timed.stats + Stats(seconds=seconds))  # type: ignore[no-any-return]


@dataclass(frozen=True, kw_only=True)
class Word:
    word: str
    """With its punctuation, and without surrounding space."""
    start: float
    end: float
    confidence: float
    """The geometric mean of its tokens' probabilities."""
    channel: int = 0


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A sentence or clause short enough for one subtitle."""

    text: str
    start: float
    end: float
    confidence: float
    language: str
    channel: int = 0
    model: str = ""
    """The model that wrote it."""
    no_speech_prob: float = 0.0
    """Whisper's probability that its utterance holds no speech. If Whisper did not run, the VAD's."""


@dataclass(frozen=True, kw_only=True)
class SpeechStarted:
    """Comes before an utterance's words, if the request asked for it. One `Final` follows each."""

    start: float
    """Where the utterance starts, as in its `Final`."""
    end: float
    """How much of the audio it took to tell that this is speech."""
    channel: int = 0


@dataclass(frozen=True, kw_only=True)
class Partial:
    """The utterance so far, as `settled + tentative`. It replaces the channel's previous partial.

    `settled` only grows during an utterance. The final is decoded afresh and replaces both parts.
    """

    settled: str
    tentative: str
    start: float
    end: float
    channel: int = 0
    lag: float = field(default=0.0, compare=False)
    """Seconds since the audio at `end` was there to be read."""


@dataclass(frozen=True, kw_only=True)
class Final:
    """One finished utterance. Its text is empty only when earlier events of it proved to be noise."""

    text: str
    language: str
    start: float
    end: float
    """No later final of this channel starts before this time, so a stream can resume from it."""
    confidence: float
    segments: tuple[Segment, ...]
    words: tuple[Word, ...]
    """Empty unless the request asked for words."""
    stats: Stats
    channel: int = 0
    lag: float = field(default=0.0, compare=False)
    """As in `Partial`. 0 unless the stream is live."""
    interrupted: bool = False
    """The server stopped within this utterance. The clients give such a final only if they cannot resume."""
    model: str = ""
    """The model that wrote it."""


@dataclass(frozen=True, kw_only=True)
class Flushed:
    """Answers a `Flush`: every final for the audio before `time` has been sent."""

    time: float


@dataclass(frozen=True, kw_only=True)
class Done:
    """The last event of a stream that ended well."""

    duration: float
    """The time at which the audio ended."""
    stats: Stats
    """For the whole stream."""
    warnings: tuple[str, ...] = ()
    """Facts about the input that a user should see, such as which of several audio tracks was read."""


@dataclass(frozen=True)
class Progress:
    """Every final for the audio before `time` has been sent. Only the clients see it, to resume."""

    time: float


Event = SpeechStarted | Partial | Final | Flushed | Done

CONTEXT_FINALS = 8
"""How many of a channel's latest finals are context for the next. Resuming a stream needs them."""

UNSPACED_LANGUAGES = frozenset({"ja", "lo", "my", "th", "yue", "zh"})
"""Languages written without spaces between words."""


@dataclass(frozen=True, kw_only=True)
class Transcript:
    """A whole recording's result, in order of time."""

    text: str
    language: str | None
    """The language spoken for longest. None when there was no speech."""
    duration: float
    segments: tuple[Segment, ...]
    words: tuple[Word, ...]
    stats: Stats
    warnings: tuple[str, ...] = ()
    """As in `Done`."""

    @classmethod
    def from_events(cls, events: Iterable[Event], warnings: Iterable[str] = ()) -> "Transcript":
        """Read a stream to its end. `warnings` come from the audio's decoder, and may grow until then."""
        finals: list[Final] = []
        done = None
        for event in events:
            if isinstance(event, Final) and event.text:
                finals.append(event)
            elif isinstance(event, Done):
                done = event
        if done is None:
            raise UnavailableError("the stream stopped before the end of the audio")

        spoken: Counter[str] = Counter()  # milliseconds, by language
        for final in finals:
            spoken[final.language] += round((final.end - final.start) * 1000)
        segments = sorted((s for final in finals for s in final.segments), key=lambda s: s.start)
        return cls(
            text=join_segments(segments),
            language=spoken.most_common(1)[0][0] if spoken else None,
            duration=done.duration,
            segments=tuple(segments),
            words=tuple(sorted((w for final in finals for w in final.words), key=lambda w: w.start)),
            stats=done.stats,
            warnings=(*warnings, *done.warnings),
        )


def join_segments(segments: Iterable[Segment]) -> str:
    text = ""
    for segment in segments:
        # A translation is labelled with the spoken language but written with spaces.
        unspaced = segment.language in UNSPACED_LANGUAGES and not text[-1:].isascii()
        text += segment.text if unspaced or not text else " " + segment.text
    return text
