"""Live streams at capacity and at three times that, while others keep asking to be let in."""

import random
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.serving import inputs
from foretell import Client, OverloadedError
from foretell.client.load import generator, playlist
from foretell.services.launcher import Server


def measure(server: Server, recordings: Sequence[Path], capacity: int, seconds: float) -> None:
    """The same streams are admitted both times. Those past them try once a second, as a client would."""
    clips, p95 = playlist.read_clips([*map(str, recordings[::4][:40])], seconds), []
    for times in (1, 3):
        full, over, waits, let_in = threading.Event(), threading.Event(), [], []
        extras = [
            threading.Thread(target=_knock, args=(server, full, over, waits, let_in))
            for _ in range((times - 1) * capacity)
        ]
        for thread in extras:
            thread.start()
        ending = threading.Thread(target=_signal, args=(server, capacity, seconds, full, over))
        ending.start()
        level = generator.measure(server.grpc_address, clips, capacity, seconds)
        for thread in (ending, *extras):
            thread.join()
        p95.append((level.final.p95, level.gap.p95))
        print(f"{times * capacity} streams, p95: finals {p95[-1][0]:.2f} s, gaps {p95[-1][1]:.2f} s")
        print(f"  of the first {capacity}, {level.refused} refused and {len(level.errors)} failed")
        if waits:
            print(f"  {len(waits)} refusals, the slowest in {max(waits):.2f} s; {len(let_in)} let in")
    finals, gaps = (over / at for at, over in zip(*p95, strict=True))
    print(f"p95 at three times capacity: finals {finals:.2f}x, gaps between partials {gaps:.2f}x")


def _signal(
    server: Server, capacity: int, seconds: float, full: threading.Event, over: threading.Event
) -> None:
    """From when the last of the admitted streams has started, until the first is about to leave."""
    end = time.monotonic() + seconds - 1
    while inputs.metric(server, "streams")["asr"] < capacity and time.monotonic() < end:
        time.sleep(0.5)
    full.set()
    time.sleep(max(end - time.monotonic(), 0))
    over.set()


def _knock(
    server: Server, full: threading.Event, over: threading.Event, waits: list[float], let_in: list[None]
) -> None:
    with Client(server.grpc_address) as client:
        full.wait()
        while not over.wait(random.uniform(0.5, 1.5)):
            began = time.monotonic()
            try:
                client.stream([], inputs.PCM).close()
                let_in.append(None)
            except OverloadedError:
                waits.append(time.monotonic() - began)
