"""What a viewer of live captions sees in each mode, and how many streams a server carries in it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

import numpy as np

from benchmarks.asr.corpus import Clip, normalize
from foretell import Client, Final, Partial, TranscribeOptions
from foretell.client.load import generator, playlist
from foretell.client.load.results import Targets


def viewing(client: Client, clips: Sequence[Clip], options: TranscribeOptions, seconds: float) -> None:
    """One stream at speaking pace. Case and punctuation are not revisions.

    A word's delay runs from its end until it is shown and never changed again. A revision is a word that an
    update changes or removes.
    """
    audio = playlist.read_clips([clip.path for clip in clips], seconds)
    began, delays, revisions = time.perf_counter(), [], 0

    def spoken() -> Iterator[bytes]:
        for count, message in enumerate(playlist.messages(audio, seconds, 1.0), 1):
            time.sleep(max(began + count / 10 - time.perf_counter(), 0))
            yield message

    shown: list[tuple[str, float]] = []  # each word, and since when
    for event in client.stream(spoken(), playlist.FORMAT, replace(options, words=True)):
        now = time.perf_counter() - began
        if isinstance(event, Partial | Final):
            text = event.text if isinstance(event, Final) else event.settled + event.tentative
            words = [normalize(word, "any").strip() for word in text.split()]
            before, shown = shown, [(word, now) for word in words]
            for block in SequenceMatcher(
                None, [w for w, _ in before], words, autojunk=False
            ).get_matching_blocks():
                shown[block.b : block.b + block.size] = before[block.a : block.a + block.size]
            revisions += len(before) - sum(since < now for _, since in shown)
        if isinstance(event, Final):
            if len(shown) == len(event.words):
                delays += [since - word.end for (_, since), word in zip(shown, event.words, strict=True)]
            shown = []
    median, p95 = np.percentile(delays, [50, 95])
    print(
        f"  {len(delays)} words: delay median {median:.2f} s, p95 {p95:.2f} s; "
        f"{revisions / len(delays):.2f} revisions a word"
    )


def capacity(
    address: str, clips: Sequence[Clip], options: TranscribeOptions, seconds: float, first: int
) -> None:
    """From a first guess, one stream more or fewer at a time, until the targets are both met and missed."""
    audio = playlist.read_clips([clip.path for clip in clips], seconds)
    streams, outcomes = first, set[bool]()
    while streams and len(outcomes) < 2:
        level = generator.measure(address, audio, streams, seconds, options)
        misses = level.misses(Targets()) + ["the generator fell behind"] * (not level.valid)
        final, gap = level.final and level.final.p95, level.gap and level.gap.worst
        print(f"  {streams} streams: final p95 {final:.2f} s, worst gap {gap:.2f} s: {misses or 'met'}")
        outcomes.add(bool(misses))
        streams += -1 if misses else 1
