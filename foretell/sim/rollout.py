"""A policy's episodes in the simulator."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import numpy as np

from foretell.api.control import Action, ControlOptions, Observation
from foretell.api.errors import InputError
from foretell.api.events import Stats
from foretell.client.loop import ChunkStream, ControlLoop, SupportsControl
from foretell.sim.scene import Scene
from foretell.sim.tasks import CAMERA, GRIPPER, MAX_STEPS, RATE, TASKS

VIDEO_SIZE, VIDEO_STRIDE = 320, 4

_ROLLOUT_SEED = 0  # the experts' seeds have 1 in this place
_TASK_PAIRS = {task: number // 2 for number, task in enumerate(TASKS)}


@dataclass
class Episode:
    task: str
    seed: int
    success: bool = False
    actions: list[Action] = field(default_factory=list)
    """One for each step of the simulator, including `dry_steps`."""
    dry_steps: int = 0
    """After the first action, the steps at which the robot had none, and held still."""
    missed_deadlines: int = 0
    latencies: list[float] = field(default_factory=list)
    """Seconds, for each action chunk."""
    seconds: float = 0.0
    """Wall-clock time from the first action to the last."""
    stats: Stats = field(default_factory=Stats)


@dataclass
class TransformedPolicy:
    """A policy whose observations are changed on their way to it."""

    policy: SupportsControl
    transform: Callable[[Observation], Observation]

    def control(
        self, observations: Iterable[Observation], options: ControlOptions = ControlOptions()
    ) -> ChunkStream:
        return self.policy.control(map(self.transform, observations), options)


def rollouts(
    policy: SupportsControl,
    tasks: Sequence[str],
    episodes: int,
    seed: int,
    options: ControlOptions,
    *,
    realtime: bool = False,
    record: Callable[[Iterator[np.ndarray]], None] | None = None,
) -> Iterator[Episode]:
    """The tasks take turns. With `realtime` the simulator does not wait for the policy.

    `record` gets each episode's pictures, which are drawn afterwards so that they cost the robot no time.
    """
    with ExitStack() as stack:
        scenes = {task: stack.enter_context(closing(Scene(task))) for task in dict.fromkeys(tasks[:episodes])}
        for number in range(episodes):
            scene = scenes[tasks[number % len(tasks)]]
            episode = run_episode(
                policy, scene, seed + number // len(tasks), options, realtime=realtime, number=number
            )
            if record is not None:
                record(_replay(scene, episode))
            yield episode


def _reset(scene: Scene, episode: Episode) -> None:
    """With the same seed, both tasks of a pair start alike."""
    scene.reset(np.random.default_rng([_ROLLOUT_SEED, _TASK_PAIRS[episode.task], episode.seed]))


def run_episode(
    policy: SupportsControl,
    scene: Scene,
    seed: int,
    options: ControlOptions,
    *,
    realtime: bool = False,
    number: int = 0,
) -> Episode:
    _reset(scene, episode := Episode(scene.task, seed))

    def observe() -> Observation:
        return Observation({CAMERA: scene.picture()}, scene.instruction, scene.state.tolist(), episode=number)

    actions, began = episode.actions, 0.0
    with ControlLoop(policy, observe, RATE if realtime else None, options) as loop:
        for tick in loop:
            if tick.chunk is not None:
                episode.stats += tick.chunk.stats
                episode.latencies.append(tick.latency)
                episode.missed_deadlines += tick.chunk.status != "complete"
            if tick.action is None and not actions:
                continue
            if tick.action is not None and len(tick.action) != GRIPPER + 1:
                raise InputError(
                    f"the policy's actions have {len(tick.action)} values, and this robot's have 4"
                )
            began = began or time.perf_counter()
            episode.dry_steps += tick.action is None
            actions.append(tick.action or (0.0, 0.0, 0.0, actions[-1][GRIPPER]))
            episode.success = scene.step(actions[-1])
            if episode.success or len(actions) == MAX_STEPS:
                break
    episode.seconds = time.perf_counter() - began
    return episode


def _replay(scene: Scene, episode: Episode) -> Iterator[np.ndarray]:
    _reset(scene, episode)
    for step, action in enumerate(episode.actions):
        if step % VIDEO_STRIDE == 0:
            yield scene.picture(VIDEO_SIZE)
        scene.step(action)
    yield scene.picture(VIDEO_SIZE)
