"""Paired episodes in the simulator: success, passes and time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from benchmarks import intervals
from foretell import Chunk, ControlOptions, Observation
from foretell.client.loop import ChunkStream, SupportsControl
from foretell.sim.rollout import Episode, run_episode
from foretell.sim.scene import Scene
from foretell.sim.tasks import CAMERA, TASKS


class Mode(NamedTuple):
    policy: SupportsControl
    options: ControlOptions = ControlOptions()
    realtime: bool = False


@dataclass
class RepeatLastAction:
    """It follows the policy for one chunk, and then repeats the last action."""

    policy: SupportsControl

    def control(
        self, observations: Iterable[Observation], options: ControlOptions = ControlOptions()
    ) -> ChunkStream:
        return _Repeats(self.policy.control(observations, options))


@dataclass
class _Repeats:
    _chunks: ChunkStream

    def __iter__(self) -> Iterator[Chunk]:
        last = None
        for chunk in self._chunks:
            yield chunk if last is None else replace(chunk, actions=(last,) * len(chunk.actions))
            last = last or chunk.actions[-1]

    def close(self) -> None:
        self._chunks.close()


def blank(observation: Observation) -> Observation:
    return replace(observation, images={CAMERA: np.full_like(observation.images[CAMERA], 128)})


def swap(observation: Observation) -> Observation:
    verb, rest = observation.instruction.split(" ", 1)
    return replace(observation, instruction=f"{'close' if verb == 'open' else 'open'} {rest}")


def run(modes: Mapping[str, Mode], seeds: range) -> dict[str, list[Episode]]:
    """Each start is played in every mode in turn."""
    played: dict[str, list[Episode]] = {name: [] for name in modes}
    for task in TASKS:
        with closing(Scene(task)) as scene:
            for seed in seeds:
                for name, (policy, options, realtime) in modes.items():
                    played[name].append(run_episode(policy, scene, seed, options, realtime=realtime))
    return played


def compare(modes: Mapping[str, Mode], seeds: range, *, timed: bool = True) -> None:
    """Print how each mode does beside the first."""
    played = run(modes, seeds)
    baseline = next(iter(played.values()))
    for name, own in played.items():
        print(f"{name}: {success(own, baseline)}; {same(own, baseline)}")
        if timed:
            print(f"  {speed(own, baseline)}")


def success(episodes: Sequence[Episode], baseline: Sequence[Episode]) -> str:
    ours, theirs = ([(episode.success, 1) for episode in side] for side in (episodes, baseline))
    return f"success {intervals.ratio(ours, 100)}%, change {intervals.difference(ours, theirs)}"


def speed(episodes: Sequence[Episode], baseline: Sequence[Episode]) -> str:
    """For each chunk, since episodes differ in length."""

    def faster(field: str) -> str:
        pairs = [
            (getattr(b.stats, field) / len(b.latencies) * len(e.latencies), getattr(e.stats, field))
            for e, b in zip(episodes, baseline, strict=True)
        ]
        milliseconds = 1000 * sum(own for _, own in pairs) / sum(len(e.latencies) for e in episodes)
        return f"{milliseconds:.2f} ms, {intervals.ratio(pairs)}x"

    passes = intervals.ratio([(e.stats.passes, len(e.latencies)) for e in episodes])
    return f"{passes} passes; decoding {faster('decode_seconds')}; all work {faster('seconds')}"


def same(episodes: Sequence[Episode], baseline: Sequence[Episode]) -> str:
    count = sum(e.actions == b.actions for e, b in zip(episodes, baseline, strict=True))
    return f"the same actions throughout in {count} of {len(episodes)}"
