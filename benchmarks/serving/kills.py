"""A replica is killed in mid-utterance, and each transcript is set beside an undisturbed one."""

import queue
import random
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.serving import inputs
from foretell import Client, Done, Event, Final, Partial
from foretell.services.launcher import Server

_CLIPS = 3


def _finals(events: Iterable[Event]) -> list[tuple[str, float, float]]:
    return [
        (event.text, event.start, event.end) for event in events if isinstance(event, Final) and event.text
    ]


def measure(server: Server, recordings: Sequence[Path], runs: int) -> None:
    generator, same, outages = random.Random(0), 0, []
    with Client(server.grpc_address) as client:
        for _ in range(runs):
            audio = bytes(inputs.SECOND).join(map(inputs.sample, generator.sample(recordings, _CLIPS)))
            expected, chunks = _finals(client.stream([audio], inputs.PCM)), queue.SimpleQueue()
            _, start, end = generator.choice([final for final in expected if final[2] - final[1] > 2.5])
            cut, seen = 2 * round(16000 * generator.uniform(start + 1.5, end - 0.5)), []
            with client.stream(iter(chunks.get, None), inputs.PCM) as events:
                chunks.put(audio[: cut - inputs.SECOND // 2])
                while len(_finals(seen)) < sum(final[2] <= start for final in expected):
                    seen.append(next(events))
                chunks.put(audio[cut - inputs.SECOND // 2 : cut])
                while not (seen and isinstance(seen[-1], Partial) and seen[-1].end > start):
                    seen.append(next(events))
                inputs.replicas(server, "asr")[0].kill()
                began = time.monotonic()
                chunks.put(audio[cut:])
                chunks.put(None)
                seen.append(next(event for event in events if not isinstance(event, Partial)))
                outages.append(time.monotonic() - began)
                seen += events
            whole = isinstance(seen[-1], Done) and seen[-1].duration == len(audio) / inputs.SECOND
            same += whole and _finals(seen) == expected
            print(
                f"{len(expected)} finals, whole: {whole}, the same: {_finals(seen) == expected}", flush=True
            )
    print(f"{same} of {runs} transcripts are whole, with the same text and times throughout")
    print(f"From the kill to the next final: median {median(outages):.1f} s, worst {max(outages):.1f} s")
