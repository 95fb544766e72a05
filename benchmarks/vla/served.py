"""A simulator that does not wait, against a real server."""

import multiprocessing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from multiprocessing.connection import Connection
from threading import Thread

import numpy as np

from benchmarks.vla import episodes
from benchmarks.vla.episodes import Mode, TransformedPolicy
from foretell import Client, ControlLoop, Observation
from foretell.sim.rollout import Episode
from foretell.sim.tasks import RATE

_OTHERS = 3


def measure(address: str, seeds: range) -> None:
    recorded: list[Observation] = []

    def record(observation: Observation) -> Observation:
        recorded.append(observation)
        return observation

    with Client(address) as client:
        (paused,) = episodes.run({"": Mode(TransformedPolicy(client, record))}, seeds).values()
        latencies = [seconds for episode in paused for seconds in episode.latencies]
        print(f"Paused: {episodes.success(paused, paused)}; {_latency(latencies)}")
        live = {"": Mode(client, realtime=True)}
        _report("At 80 Hz", *episodes.run(live, seeds).values(), paused)
        with _other_clients(address, recorded):
            _report(f"With {_OTHERS} more clients", *episodes.run(live, seeds).values(), paused)


def _report(title: str, played: Sequence[Episode], paused: Sequence[Episode]) -> None:
    latencies, steps = [t for e in played for t in e.latencies], sum(len(e.actions) for e in played)
    print(f"{title}: {episodes.success(played, paused)}; {_latency(latencies)}")
    print(
        f"  {sum(e.missed_deadlines for e in played)} of {len(latencies)} chunks cut or expired; "
        f"{sum(e.dry_steps for e in played)} of {steps} steps dry; "
        f"{(steps - len(played)) / sum(e.seconds for e in played):.1f} steps a second"
    )


def _latency(seconds: Sequence[float]) -> str:
    return "latency {:.1f} ms, p95 {:.1f}, p99 {:.1f}".format(*np.percentile(seconds, [50, 95, 99]) * 1000)


@contextmanager
def _other_clients(address: str, recorded: list[Observation]) -> Iterator[None]:
    """In another process, so that they do not share the simulator's interpreter."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_replay, args=(address, recorded, theirs), daemon=True
    )
    process.start()
    ours.recv()
    yield
    ours.send(None)
    print(f"  the others: {ours.recv()}")
    process.join()


def _replay(address: str, recorded: list[Observation], parent: Connection) -> None:
    latencies: list[float] = []
    dry: list[bool] = []

    def robot(first: int) -> None:
        observations = cycle(recorded[first:] + recorded[:first])
        with Client(address) as client, ControlLoop(client, lambda: next(observations), RATE) as loop:
            for tick in loop:
                latencies.extend([tick.latency] if tick.chunk else [])
                dry.append(tick.action is None)
                if stopped:
                    return

    stopped = False
    threads = [Thread(target=robot, args=(len(recorded) * n // _OTHERS,)) for n in range(_OTHERS)]
    for thread in threads:
        thread.start()
    parent.send(None)
    parent.recv()
    stopped = True
    for thread in threads:
        thread.join()
    parent.send(f"{_latency(latencies)}; {sum(dry)} of {len(dry)} steps dry")
