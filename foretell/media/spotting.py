"""Spotting, as subtitlers call it: which words share a cue, and when each cue comes and goes.

Times are whole milliseconds, as in the files, so that rounding cannot make a cue too short or overlap two.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from foretell.media.lines import Layout, Unit
from foretell.media.phrases import SENTENCE

MIN_DURATION, MAX_DURATION = 834, 7000  # the minimum is 20 frames of film
PAUSE, LONG_PAUSE = 300, 1500  # the first ends a phrase, and no cue spans the second

_COLUMNS_PER_SECOND = 17  # a comfortable reading speed
_HOLD, _MAX_HOLD = 500, 1500  # how long a cue stays after its speech: always, and if it needs reading time
_MIN_GAP = 500  # a shorter gap between cues is seen as a flicker, so it is closed
# How far a cue's start may move from its first word, to give reading time. Of the 0.3 s that a start may be
# out by, the rest is for the word's own time: a recognizer's 80 ms frame, and a microphone's delay and drift.
_MAX_SHIFT = 150
_MAX_DELAY = 750  # how far it may move so that a cue lasts `MIN_DURATION`
_SHORTEST = 40  # the duration of a cue when even that is not enough

# Costs, on the scale of `phrases`.
_CUE_COST = 2.0
_CUE_BREAK_WEIGHT = 1.5  # a break between cues matters more than one between lines
_INNER_SENTENCE_COST = 3.0  # of each sentence after a cue's first
_CUT_SENTENCE_COST = 10.0  # of a part of a sentence that shares its cue with another
_SHARED_COST = 6.0  # of each channel after a cue's first
_INNER_PAUSE_COST, _HURRY_COST, _TOO_SHORT_COST = 8.0, 14.0, 100.0  # for each second


@dataclass(frozen=True)
class TimedUnit:
    unit: Unit
    start: int
    end: int
    channel: int
    pause: int
    """The silence before it, in its channel."""


@dataclass(frozen=True)
class Spot:
    """The words of one cue. `start` and `end` are those of their speech."""

    words: Sequence[TimedUnit]
    start: int
    end: int
    limit: int
    """The latest that the cue could stay."""
    reading_time: int

    @property
    def earliest(self) -> int:
        """The cue starts before its speech only if it lacks time."""
        room = self.limit - self.start
        return self.start - max(clamp(self.reading_time - room, 0, _MAX_SHIFT), MIN_DURATION - max(room, 0))


def split_cues(
    words: Sequence[TimedUnit], limit: int, new_layout: Callable[[int], Layout], max_lines: int
) -> list[Spot]:
    """The cheapest way to cut words into cues that end by `limit`, by dynamic programming from the last back.

    `new_layout` gives an empty layout for a channel.
    """
    costs, spots = {len(words): 0.0}, dict[int, list[Spot]]({len(words): []})
    for first in reversed(range(len(words))):
        choices = _candidates(words[first:], limit, new_layout, max_lines)
        totals = ((cost + costs[first + len(spot.words)], spot) for cost, spot in choices)
        costs[first], spot = min(totals, key=lambda choice: choice[0])
        spots[first] = [spot, *spots[first + len(spot.words)]]
    return spots[0]


def _candidates(
    words: Sequence[TimedUnit], limit: int, new_layout: Callable[[int], Layout], max_lines: int
) -> Iterator[tuple[float, Spot]]:
    """Each cue that could start with the first word, and its cost."""
    layouts: dict[int, Layout] = {}
    start, end, columns, cost, sentences = words[0].start, words[0].end, 0, _CUE_COST, 1
    for size, word in enumerate(words, 1):
        unit, following = word.unit, words[size] if size < len(words) else None
        if word.channel not in layouts:
            # The longer the pause, the less it matters what a break there separates.
            cost += _CUE_BREAK_WEIGHT * unit.break_cost * max(1 - word.pause / LONG_PAUSE, 0) ** 2
            cost += _SHARED_COST * bool(layouts)
            layouts[word.channel] = new_layout(word.channel)
        elif unit.break_cost == SENTENCE:
            cost, sentences = cost + _INNER_SENTENCE_COST, sentences + 1
        layouts[word.channel].add(unit)
        cost += _INNER_PAUSE_COST * max(word.start - end - PAUSE, 0) / 1000
        start, end = min(start, word.start), max(end, word.end)
        columns += unit.columns + (unit.spaced and size > 1)
        if size > 1 and (
            sum(each.count for each in layouts.values()) > max_lines or end - start > MAX_DURATION
        ):
            return

        stay = min(following.start if following else limit, end + _MAX_HOLD, start + MAX_DURATION)
        reading_time = clamp(math.ceil(1000 * columns / _COLUMNS_PER_SECOND), MIN_DURATION, MAX_DURATION)
        total = cost + sum(each.cost for each in layouts.values())
        total += _HURRY_COST * max(start + reading_time - stay, 0) / 1000
        total += _TOO_SHORT_COST * max(start + MIN_DURATION - stay, 0) / 1000
        if sentences > 1:
            total += _CUT_SENTENCE_COST * sum(
                w.unit.break_cost != SENTENCE for w in (words[0], following) if w
            )
        yield total, Spot(words[:size], start, end, stay, reading_time)


def time_cue(spot: Spot, free: int, following: Spot | int, *, is_last: bool) -> tuple[int, int]:
    """The start and end of a cue that may not start before `free`.

    `following` is the next cue's spot, the start of its speech or, if this one `is_last`, the audio's end.
    """
    start = max(spot.earliest, free)
    limit = _handover(spot, following, start) if isinstance(following, Spot) else following
    end = max(spot.end + _HOLD, min(start + spot.reading_time, spot.end + _MAX_HOLD), start + MIN_DURATION)
    if end + (0 if is_last else _MIN_GAP) > limit:
        end = limit
    return start, clamp(end, start + (MIN_DURATION if is_last else _SHORTEST), start + MAX_DURATION)


def _handover(spot: Spot, following: Spot, start: int) -> int:
    """When `following` replaces a cue that began at `start`. The more hurried of the two gains a little."""
    share = spot.reading_time / (spot.reading_time + following.reading_time)
    fair = start + round((following.limit - start) * share)
    lack = clamp(start + spot.reading_time - following.start, 0, _MAX_SHIFT)
    time = clamp(fair, max(following.earliest, min(spot.end, following.start)), following.start + lack)
    time = min(time, max(following.limit - MIN_DURATION, following.start - _MAX_DELAY))
    return max(time, min(start + MIN_DURATION, following.start + _MAX_DELAY))


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
