"""Building subtitle cues from a stream's finals. Times are whole milliseconds, unless they are floats."""

import copy
import heapq
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

from foretell.api.events import Final, Segment, Word, join_segments
from foretell.api.schema import Options, option
from foretell.media.lines import Layout, plain, split_units
from foretell.media.phrases import CONJUNCTION
from foretell.media.spotting import (
    LONG_PAUSE,
    MIN_DURATION,
    PAUSE,
    Spot,
    TimedUnit,
    clamp,
    split_cues,
    time_cue,
)

_LIVE_PADDING = 400  # the most silence that a live final includes after its speech
_LIVE_UTTERANCE = 30_000  # no live utterance is this long
_WINDOW, _LOOKAHEAD = 96, 32  # the words that are split at once, and those of them that are split again


@dataclass(frozen=True, kw_only=True)
class SubtitleOptions(Options):
    """The size of a cue."""

    max_line_width: int = option(
        42, "Columns in a subtitle's line. A Chinese or Japanese character takes two.", ge=10, le=200
    )
    max_line_count: int = option(2, "Lines in a subtitle.", ge=1, le=10)


@dataclass(frozen=True)
class Cue:
    start: int
    end: int
    lines: dict[int, list[str]]
    """By channel. Channels that speak at once share a cue."""


def channel_tag(channel: int) -> str:
    return f"[Channel {channel}] "


class CueBuilder:
    """Finals in, cues out, in order and never overlapping. Without `words`, a segment's time is shared out.

    A cue depends on the speech that follows it, so the last few wait for later finals, or for `flush`.
    """

    def __init__(
        self,
        options: SubtitleOptions = SubtitleOptions(),
        *,
        channels: int | None = None,
        live: bool = False,
        start: float = 0.0,
        duration: float | None = None,
    ) -> None:
        """`channels` is their number, if they are split, and leaves room for their tags.

        If `live`, one channel's cues do not wait, and end within the `duration`, if that is known.
        """
        self._options, self._channels, self._live = options, channels, live
        self._duration = _ms(duration) if duration else math.inf
        self._free = _ms(start)
        """No cue may start before this."""
        self._heard = dict.fromkeys(range(channels or 0), 0)
        """By channel, the end of its last final."""
        self._last: dict[int, TimedUnit] = {}
        self._unordered: list[tuple[int, int, list[TimedUnit]]] = []
        """A heap of phrases by their start, which wait until no channel can bring an earlier one."""
        self._phrase_count = 0
        self._words: list[TimedUnit] = []

    def add(self, final: Final) -> list[Cue]:
        """The cues that this final settles."""
        self.add_speech(final.segments, final.words)
        end = self._heard[final.channel] = _ms(final.end)
        if self._live and len(self._heard) == 1 and final.channel in self._last:
            # An utterance is cut in the middle of its pause, so as much silence follows it as it ends with.
            silence = clamp(end - self._last[final.channel].end, 0, _LIVE_PADDING)
            return self.flush(min(end + silence, self._duration) / 1000)
        ordered = max(min(self._heard.values()), end - _LIVE_UTTERANCE if self._live else 0)
        return self._build(ordered if len(self._heard) > 1 else math.inf, None)

    def add_speech(self, segments: Sequence[Segment], words: Sequence[Word]) -> None:
        """Take in more of one channel's speech."""
        for phrase in self._phrases(self._timed(segments, words)):
            heapq.heappush(self._unordered, (phrase[0].start, self._phrase_count, phrase))
            self._phrase_count += 1

    def flush(self, until: float = 0.0) -> list[Cue]:
        """All the cues that are left. The audio ends at `until` seconds, or else with the last final."""
        ends = [_ms(until), *self._heard.values(), *(word.end for word in self._last.values())]
        return self._build(math.inf, max(ends))

    def preview(self) -> list[Cue]:
        """What `flush` would give now."""
        return copy.deepcopy(self).flush()

    def _timed(self, segments: Sequence[Segment], words: Sequence[Word]) -> Iterator[TimedUnit]:
        times = _character_times(segments, deque(words))
        for run in _runs(segments):
            channel, text = run[0].channel, plain(join_segments(run))
            last = self._last.get(channel)
            width = self._options.max_line_width - self._indent(channel)
            for unit in split_units(text, run[0].language, width, last.unit.text if last else ""):
                spans = list(islice(times, _letters(unit.text)))
                start = max(_ms(spans[0][0]), last.start if last else 0)
                pause = start - last.end if last else LONG_PAUSE
                end = max(_ms(spans[-1][1]), start)
                last = self._last[channel] = TimedUnit(unit, start, end, channel, pause)
                yield last

    def _phrases(self, words: Iterator[TimedUnit]) -> list[list[TimedUnit]]:
        """Groups of at most a line. Channels that speak at once take turns by these, not word by word."""
        phrases: list[list[TimedUnit]] = []
        room = 0
        for word in words:
            room -= word.unit.columns + word.unit.spaced
            if room < 0 or word.unit.break_cost <= CONJUNCTION or word.pause >= PAUSE or not phrases:
                phrases.append([])
                room = self._options.max_line_width - self._indent(word.channel) - word.unit.columns
            phrases[-1].append(word)
        return phrases

    def _indent(self, channel: int) -> int:
        return len(channel_tag(channel)) if self._channels else 0

    def _layout(self, channel: int) -> Layout:
        return Layout(self._options.max_line_width, self._indent(channel))

    def _build(self, ordered: float, audio_end: int | None) -> list[Cue]:
        """Make the cues that later speech cannot change. All speech that starts before `ordered` is here."""
        while self._unordered and self._unordered[0][0] <= ordered:
            self._words += heapq.heappop(self._unordered)[2]
        cues = []
        while words := self._words:
            size, speech_end = 1, words[0].end
            while size < min(len(words), _WINDOW) and words[size].start - speech_end < LONG_PAUSE:
                size, speech_end = size + 1, max(speech_end, words[size].end)
            if (limit := words[size].start if size < len(words) else audio_end) is None:
                break
            settled = size - _LOOKAHEAD if size == _WINDOW < len(words) else size
            spots, used = split_cues(words[:size], limit, self._layout, self._options.max_line_count), 0
            followers: list[Spot | int] = [*spots[1:], limit]
            for spot, following in zip(spots, followers, strict=True):
                if used < settled:
                    used += len(spot.words)
                    start, self._free = time_cue(spot, self._free, following, is_last=used == len(words))
                    cues.append(Cue(start, self._free, self._lines(spot)))
            del words[:used]
        return cues

    def _lines(self, spot: Spot) -> dict[int, list[str]]:
        """Channels that take turns are in that order. Those that talk at once keep their places."""
        channels = [word.channel for word in spot.words]
        if any(after.start < before.end for before, after in pairwise(spot.words)):
            channels.sort()
        layouts = {channel: self._layout(channel) for channel in channels}
        for word in spot.words:
            layouts[word.channel].add(word.unit)
        return {channel: layout.lines() for channel, layout in layouts.items()}


def caption_cues(text: str, start: float, end: float, options: SubtitleOptions) -> list[Cue]:
    """Cues that show a text from `start` to `end`. They have extra lines if more cues would be too short."""
    layout, first, last = Layout(options.max_line_width), _ms(start), _ms(end)
    for unit in split_units(plain(text), "en", options.max_line_width):
        layout.add(unit)
    if not (lines := layout.lines()):
        return []
    parts = min(math.ceil(len(lines) / options.max_line_count), max((last - first) // MIN_DURATION, 1))
    edges = [(first + (last - first) * n // parts, len(lines) * n // parts) for n in range(parts + 1)]
    return [Cue(t0, max(t1, t0 + 1), {0: lines[n0:n1]}) for (t0, n0), (t1, n1) in pairwise(edges)]


def _runs(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Segments with no pause between them. In a script without spaces, one may end inside a word."""
    runs: list[list[Segment]] = []
    for segment in segments:
        last = runs[-1][-1] if runs else None
        if last is None or _ms(segment.start - last.end) >= PAUSE or segment.language != last.language:
            runs.append([])
        runs[-1].append(segment)
    return runs


def _character_times(segments: Sequence[Segment], words: deque[Word]) -> Iterator[tuple[float, float]]:
    """The start and end of each character but spaces. A segment that its words do not spell is one span."""
    for segment in segments:
        spans, wanted = [], _letters(segment.text)
        while words and words[0].start < segment.start:
            words.popleft()
        while words and wanted > 0 and words[0].start <= segment.end:
            word = words.popleft()
            spans.append((_letters(word.word), word.start, word.end))
            wanted -= spans[-1][0]
        for size, start, end in [(_letters(segment.text), segment.start, segment.end)] if wanted else spans:
            yield from pairwise(start + (end - start) * n / size for n in range(size and size + 1))


def _letters(text: str) -> int:
    return len(plain(text).replace(" ", ""))


def _ms(seconds: float) -> int:
    return max(round(seconds * 1000), 0)
