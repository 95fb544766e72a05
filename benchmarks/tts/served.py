"""One stream at a time, against a real server."""

import time
from collections.abc import Sequence

import numpy as np

from foretell import Audio, Client, SpeakOptions


def measure(address: str, texts: Sequence[str]) -> None:
    """Times run from before the call is opened. A stall is how long a player with no buffer would wait."""
    firsts, stalls, seconds, duration = [], [], 0.0, 0.0
    with Client(address) as client:
        for seed, text in enumerate(texts):
            began, arrivals, lengths = time.perf_counter(), [], []
            for event in client.speak(text, SpeakOptions(seed=seed)):
                if isinstance(event, Audio):
                    arrivals.append(time.perf_counter() - began)
                    lengths.append(len(event.pcm) / 2 / event.sample_rate)
            firsts.append(arrivals[0])
            stalls.append(max(np.array(arrivals) - arrivals[0] - np.cumsum([0, *lengths[:-1]])))
            seconds, duration = seconds + time.perf_counter() - began, duration + sum(lengths)
    print(
        "Over gRPC: first audio in {:.0f} ms, p95 {:.0f}, worst {:.0f}".format(
            *np.percentile(firsts, [50, 95, 100]) * 1000
        )
    )
    print(
        f"  {duration / seconds:.1f} times real time; {np.count_nonzero(stalls)} of {len(texts)} would stall"
    )
