"""Live streams through a real server's front door."""

import subprocess
import sys
import time
import timeit
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, islice, pairwise

import numpy as np

from benchmarks.asr.corpus import Clip, error_rate
from benchmarks.asr.peer import Peer
from foretell import AudioFormat, Client, Event, Final, Flush, Flushed, Partial, Transcript
from foretell.services import processes
from foretell.services.launcher import Server

_PCM = AudioFormat(encoding="s16le")
_MESSAGE_BYTES, _BYTES_A_SECOND = 3_200, 32_000


def _pcm(clip: Clip) -> bytes:
    return (clip.samples() * 32768).clip(-32768, 32767).astype("<i2").tobytes()


def _speak(client: Client, audio: bytes, skip: float = 0.0) -> Iterator[tuple[Event, float]]:
    """Each event, and the time in the audio at which it came. The first `skip` seconds are sent at once."""
    began = time.perf_counter() - skip

    def chunks() -> Iterator[bytes | Flush]:
        for at in range(0, len(audio), _MESSAGE_BYTES):
            message = audio[at : at + _MESSAGE_BYTES]
            time.sleep(max(began + (at + len(message)) / _BYTES_A_SECOND - time.perf_counter(), 0))
            yield message
        yield Flush()

    return ((event, time.perf_counter() - began) for event in client.stream(chunks(), _PCM))


def _spread(values: Sequence[float]) -> str:
    median, p95, worst = np.percentile(values, [50, 95, 100])
    return f"median {median:.3f}, p95 {p95:.3f}, worst {worst:.3f}"


def latency(client: Client, peer: Peer, clips: Sequence[Clip]) -> None:
    """Each clip is spoken once with a pause after it, and once with a flush 0.1 s after its last word."""
    print(f"{len(clips)} utterances at speaking pace, in 100 ms messages, each as a new stream")
    firsts, gaps, pauses, flushes, ratios = [], [], [], [], []
    for clip in clips:
        audio = _pcm(clip)
        events = list(_speak(client, audio + bytes(_BYTES_A_SECOND)))
        finals = [(event, now) for event, now in events if isinstance(event, Final) and event.segments]
        spoken_until = finals[-1][0].segments[-1].end
        firsts.append(events[0][1] - finals[0][0].segments[0].start)
        gaps += [b - a for (x, a), (y, b) in pairwise(events) if type(x) is type(y) is Partial]
        pauses.append(finals[-1][1] - spoken_until)

        audio = audio[: round((spoken_until + 0.1) * _BYTES_A_SECOND / 2) * 2]
        seconds = len(audio) / _BYTES_A_SECOND
        events = list(_speak(client, audio, skip=max(seconds - 2.5, 0)))
        flushes.append(next(now for event, now in events if isinstance(event, Flushed)) - seconds)
        began = time.perf_counter()
        peer.transcribe(clip.path, clip.language)
        ratios.append(flushes[-1] / (time.perf_counter() - began))
    print(f"  first word to the first partial, s:       {_spread(firsts)}")
    print(f"  between partials, s:                      {_spread(gaps)}; {1 / np.mean(gaps):.1f} a second")
    print(f"  last word to the final, after a pause, s: {_spread(pauses)}")
    print(f"  flush to the final, s:                    {_spread(flushes)}")
    print(f"  as a share of the peer's time:            {_spread(ratios)}")


def accuracy(client: Client, clips: Sequence[Clip]) -> None:
    """Finals do not depend on the pace, so these streams go as fast as they are taken."""
    live = [Transcript.from_events(client.stream([_pcm(clip), Flush()], _PCM)).text for clip in clips]
    print(f"{len(clips)} utterances as live streams: errors {error_rate(clips, live):.2f}%")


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


def start(clip: Clip, models: Sequence[str | None]) -> None:
    print("A warm `foretell transcribe` of one short clip, from start to exit; the best of three")
    for model in models:
        command = [
            sys.executable,
            "-m",
            "foretell",
            "transcribe",
            clip.path,
            *(["--model", model] if model else []),
        ]
        run = partial(subprocess.run, command, check=True, capture_output=True)
        print(f"  {model or 'default':28} {min(timeit.repeat(run, number=1, repeat=3)):.2f} s")
