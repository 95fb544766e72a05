"""A 20 Hz robot, alone and beside pictures and a file upload on the same server. It needs a quiet machine."""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import queue
import sys
import threading
import time
from pathlib import Path
from typing import Any

import httpx2
import numpy as np

from benchmarks.serving import inputs
from foretell import Client, Delta, Message, Observation
from foretell.media.writers import AudioEncoder

_PERIOD, _WARM_SECONDS, _RECORDINGS = 0.05, 1.5, 40
_SETTLE_SECONDS = 8  # A recognizer that started beside other applications times itself again.


def robot(client: Client, seconds: float) -> list[float]:
    """Milliseconds from each observation to its chunk. A late chunk delays the next observation."""
    generator, observations, latencies = np.random.default_rng(0), queue.SimpleQueue[Observation](), []
    with client.control(iter(observations.get, None)) as chunks:
        for step in range(round(seconds / _PERIOD)):
            observation, began = inputs.observation(generator, step=step), time.perf_counter()
            observations.put(observation)
            assert next(chunks).status == "complete"
            latencies.append(1000 * (taken := time.perf_counter() - began))
            time.sleep(max(_PERIOD - taken, 0))
    return latencies


def _neighbours(grpc: str, http: str, data: Path, go: Any, stop: Any, words: Any) -> None:
    """Ask about one picture after another, and upload one MP3 after another. `words` counts their text."""

    def pictures() -> None:
        with Client(grpc) as client:
            for path in itertools.cycle(sorted((data / "images-eval").glob("*.jpg"))):
                for event in client.chat([Message.about(path, "Describe this image.")]):
                    words[0] += event.text.count(" ") if isinstance(event, Delta) else 0

    def uploads() -> None:
        url, form = f"{http}/v1/audio/transcriptions", {"data": {"stream": "true"}, "files": {"file": mp3}}
        while True:
            with httpx2.stream("POST", url, **form, timeout=None, trust_env=False) as reply:
                for line in reply.raise_for_status().iter_lines():
                    words[1] += len(json.loads(line.removeprefix("data:") or "{}").get("delta", "").split())

    pcm = b"".join(map(inputs.sample, inputs.recordings(data / "speech-eval")[:_RECORDINGS]))
    with contextlib.closing(AudioEncoder("mp3")) as encoder:
        mp3 = encoder.add(pcm, 16_000) + encoder.close()
    go.wait()  # The file is ready.
    go.wait()  # The robot has been measured alone.
    for work in (pictures, uploads):
        threading.Thread(target=work, daemon=True).start()
    stop.wait()


def measure(foretell: Path, data: Path, seconds: float) -> None:
    """The neighbours' client has a process of its own, so that it does not share the robot's interpreter."""
    spawn = multiprocessing.get_context("spawn")
    go, stop, words = spawn.Barrier(2), spawn.Event(), spawn.RawArray("i", 2)
    with inputs.serving(foretell, "vla", "asr", "vlm") as server, Client(server.grpc) as client:
        arguments = server.grpc, server.http, data, go, stop, words
        (others := spawn.Process(target=_neighbours, args=arguments, daemon=True)).start()
        robot(client, _SETTLE_SECONDS)
        go.wait()
        alone = robot(client, seconds / 2)
        go.wait()
        beside = robot(client, seconds)
        answered, transcribed = words
        stop.set()
        others.join()
        robot(client, _WARM_SECONDS)
        alone += robot(client, seconds / 2)
    (median, p95), (busy_median, busy_p95) = (np.percentile(each, [50, 95]) for each in (alone, beside))
    print(f"  alone: median {median:.1f} ms, p95 {p95:.1f}")
    print(f"  beside them: median {busy_median:.1f} ms, p95 {busy_p95:.1f}, which is {busy_p95 / p95:.2f}x")
    print(
        f"  in those {seconds:g} s, {answered} words of answers and {transcribed} of transcript", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.neighbours", description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("FORETELL_DATA"))
    parser.add_argument("--seconds", type=float, default=30, help="beside the others, and as long alone")
    parser.add_argument("--against", type=Path, help="another checkout's `foretell` command, to race")
    arguments = parser.parse_args()
    if arguments.data is None:
        parser.error("give --data, or set FORETELL_DATA")
    commands = {"This version": Path(sys.executable).with_name("foretell"), "The other": arguments.against}
    for name, command in commands.items():
        if command is not None:
            print(f"{name}:")
            measure(command, arguments.data, arguments.seconds)


if __name__ == "__main__":
    main()
