"""Live streams through a real server's front door."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle, islice, pairwise

import numpy as np

from benchmarks.asr.corpus import Clip, error_rate
from benchmarks.asr.peer import Peer
from foretell import AudioFormat, Client, Final, Flush, Flushed, Partial, Transcript
from foretell.services import processes
from foretell.services.launcher import Server

_PCM = AudioFormat(encoding="s16le")
_MESSAGE_BYTES, _BYTES_A_SECOND = 3_200, 32_000


def _pcm(clip: Clip) -> bytes:
    return (clip.samples() * 32768).clip(-32768, 32767).astype("<i2").tobytes()


@dataclass
class _Timeline:
    """Wall times, from the moment at which the clip's first sample was spoken."""

    flush_sent: float = 0.0
    flush_answered: float = 0.0
    first_word_spoken: float | None = None
    partials: list[list[float]] = field(default_factory=lambda: [[]])
    """For each utterance."""


def _speak(client: Client, audio: bytes) -> _Timeline:
    timeline, began = _Timeline(), time.perf_counter()

    def chunks() -> Iterator[bytes | Flush]:
        for at in range(0, len(audio), _MESSAGE_BYTES):
            message = audio[at : at + _MESSAGE_BYTES]
            time.sleep(max(began + (at + len(message)) / _BYTES_A_SECOND - time.perf_counter(), 0))
            timeline.flush_sent = time.perf_counter() - began
            yield message
        yield Flush()

    for event in client.stream(chunks(), _PCM):
        now = time.perf_counter() - began
        if isinstance(event, Partial):
            timeline.partials[-1].append(now)
        elif isinstance(event, Final):
            timeline.partials.append([])
            if timeline.first_word_spoken is None and event.segments:
                timeline.first_word_spoken = event.segments[0].start
        elif isinstance(event, Flushed):
            timeline.flush_answered = now
    return timeline


def _spread(values: Sequence[float]) -> str:
    median, p95, worst = np.percentile(values, [50, 95, 100])
    return f"median {median:.3f}, p95 {p95:.3f}, worst {worst:.3f}"


def latency(client: Client, peer: Peer, clips: Sequence[Clip]) -> None:
    print(f"{len(clips)} utterances at speaking pace, in 100 ms messages, each followed by a flush")
    waits, ratios, firsts, gaps = [], [], [], []
    for clip in clips:
        timeline = _speak(client, _pcm(clip))
        began = time.perf_counter()
        peer.transcribe(clip.path, clip.language)
        peer_seconds = time.perf_counter() - began
        waits.append(timeline.flush_answered - timeline.flush_sent)
        ratios.append(waits[-1] / peer_seconds)
        first = next(chain(*timeline.partials), timeline.flush_answered)
        firsts.append(first - (timeline.first_word_spoken or 0.0))
        gaps += [b - a for times in timeline.partials for a, b in pairwise(times)]
    print(f"  last audio to the last final, s:     {_spread(waits)}")
    print(f"  as a share of the peer's time:       {_spread(ratios)}")
    print(f"  first word to the first partial, s:  {_spread(firsts)}")
    print(f"  between partials, s:                 {_spread(gaps)}; {1 / np.mean(gaps):.1f} a second")


def accuracy(client: Client, clips: Sequence[Clip]) -> None:
    """Finals do not depend on the pace, so these streams go as fast as they are taken."""
    live = [Transcript.from_events(client.stream([_pcm(clip), Flush()], _PCM)).text for clip in clips]
    whole = [client.transcribe(clip.path).text for clip in clips]
    rates = error_rate(clips, live), error_rate(clips, whole)
    print(f"{len(clips)} utterances: errors {rates[0]:.2f}% live, {rates[1]:.2f}% as files")


def memory(client: Client, server: Server, clips: Sequence[Clip]) -> None:
    print("The replica's resident memory over one live stream of an hour, sent as fast as it is taken")
    replica = max(processes.members(server.pid), key=lambda process: process.memory_info().rss)
    audio = b"".join(map(_pcm, clips))
    seconds = (audio[at : at + _BYTES_A_SECOND] for at in range(0, len(audio), _BYTES_A_SECOND))
    peaks: dict[int, int] = {}
    for event in client.stream(islice(cycle(seconds), 3600), _PCM):
        if isinstance(event, Final):
            part = int(event.start // 600)
            peaks[part] = max(peaks.get(part, 0), replica.memory_info().rss)
    print("  highest in each ten minutes, MB: " + " ".join(f"{peak / 1e6:.0f}" for peak in peaks.values()))
