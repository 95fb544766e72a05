"""One timed answer, from Foretell or a peer."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import intervals
from foretell import Answer, DescribeOptions, Describer, Message
from foretell.vlm.answerer import CACHED_ROWS, CACHED_TILES
from foretell.vlm.caches import PrefixCache
from foretell.vlm.images import EncoderCache


class Run(NamedTuple):
    text: str
    tokens: int
    passes: int
    decode_seconds: float
    first_seconds: float
    """From the picture's path to the first token."""


def ask(
    describer: Describer,
    pictures: Path | Sequence[object],
    prompt: str,
    options: DescribeOptions,
    clock: Callable[[], float] = time.perf_counter,
) -> Run:
    began = clock()
    with describer.chat([Message.about(pictures, prompt)], options) as events:
        event = next(events)
        first = clock() - began
        *_, event = event, *events
    assert isinstance(event, Answer)
    return Run(event.text, event.stats.tokens, event.stats.passes, event.stats.decode_seconds, first)


def clear_caches(describer: Describer) -> None:
    """Empty the caches, so that the next answer does all of its own work."""
    answerer = describer._answerer
    answerer.encoder_cache = EncoderCache(answerer.model.family, CACHED_TILES)
    answerer.prefix_cache = PrefixCache(answerer.model.decoder.pool, CACHED_ROWS)


def acceptance(runs: Sequence[Run]) -> str:
    return intervals.ratio([(run.tokens, run.passes) for run in runs])


def speed(runs: Sequence[Run], baseline: Sequence[Run]) -> str:
    """Tokens a second against the baseline's, whose answers may have other lengths."""
    pairs = zip(runs, baseline, strict=True)
    return (
        intervals.ratio([(b.decode_seconds / b.tokens * r.tokens, r.decode_seconds) for r, b in pairs]) + "x"
    )


def time_per_token(runs: Sequence[Run]) -> str:
    return (
        f"{1000 * sum(run.decode_seconds for run in runs) / sum(run.tokens for run in runs):.1f} ms a token"
    )
