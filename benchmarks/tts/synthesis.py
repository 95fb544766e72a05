"""Speaking one text, and keeping all that the benchmarks measure."""

import time
from typing import NamedTuple

import numpy as np

from foretell import (
    Audio,
    AudioFormat,
    Client,
    Speaker,
    SpeakOptions,
    Spoken,
    Stats,
    TranscribeOptions,
    Transcriber,
)


class Synthesis(NamedTuple):
    samples: np.ndarray
    rate: int
    stats: Stats = Stats()
    failed: bool = False
    """A sentence was refused or ran away."""
    first_audio: float = 0.0
    seconds: float = 0.0
    """Both are wall times, from before the stream was opened."""
    stalled: bool = False
    """A player with no buffer would have had to wait."""

    def transcribe(self, transcriber: Transcriber, options: TranscribeOptions) -> str:
        if not len(self.samples):
            return ""
        return transcriber.transcribe(self.samples, options, AudioFormat(sample_rate=self.rate)).text


def say(speaker: Speaker | Client, text: str, **options: object) -> Synthesis:
    began, pieces, arrivals, ends = time.perf_counter(), list[Audio](), list[float](), list[Spoken]()
    for event in speaker.speak(text, SpeakOptions(**options)):
        if isinstance(event, Audio):
            arrivals.append(time.perf_counter() - began)
            pieces.append(event)
        else:
            ends.append(event)
    seconds = time.perf_counter() - began
    if not pieces:
        return Synthesis(np.empty(0), 0, failed=True)
    due = arrivals[0] + np.cumsum([piece.seconds for piece in pieces])
    return Synthesis(
        samples=np.frombuffer(b"".join(piece.pcm for piece in pieces), "<i2"),
        rate=pieces[0].sample_rate,
        stats=sum((end.stats for end in ends), Stats()),
        failed=any(end.status != "complete" for end in ends),
        first_audio=arrivals[0],
        seconds=seconds,
        stalled=bool((arrivals[1:] > due[:-1]).any()),
    )
