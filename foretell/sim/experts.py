"""Demonstrations by Meta-World's scripted experts."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from PIL import Image

from foretell.media.demonstrations import Moment
from foretell.sim.scene import Scene
from foretell.sim.tasks import CAMERA, GRIPPER, MAX_STEPS, TASKS

_HORIZON = 8  # actions in each moment
_SEGMENT_STEPS, _OBSERVED_STEPS = 14, (0, 3, 6)  # the expert's steps between pushes, and those that are kept
_MAX_PUSH_STEPS = 6
_TRAINING_SEED = 1  # a rollout's seeds have 0 in this place, so that it never sees a training scene


@dataclass(frozen=True)
class Experts:
    """The hand is pushed at random between segments of the expert's steps, so the data shows recovery."""

    episodes: int  # for each task
    grippers = (GRIPPER,)
    action_names = ("dx", "dy", "dz", "gripper")
    state_names = ("x", "y", "z", "opening")

    @property
    def identity(self) -> str:
        return f"metaworld-2-{self.episodes}"

    def moments(self) -> Iterator[Moment]:
        for number, task in enumerate(TASKS):
            with closing(Scene(task)) as scene:
                for seed in range(self.episodes):
                    generator = np.random.default_rng([_TRAINING_SEED, number, seed])
                    yield from _episode(scene, generator, seed * len(TASKS) + number)


def _episode(scene: Scene, generator: np.random.Generator, episode: int) -> Iterator[Moment]:
    scene.reset(generator)
    step, done = 0, False
    while not done and step < MAX_STEPS:
        observations, actions = {}, []
        for offset in range(_SEGMENT_STEPS):
            if offset in _OBSERVED_STEPS and not done:
                observations[offset] = Image.fromarray(scene.picture()), scene.state
            actions.append(scene.expert_action())
            done |= scene.step(actions[-1])
        for offset, (picture, state) in observations.items():
            chunk = np.array(actions[offset : offset + _HORIZON])
            yield Moment(episode, step + offset, {CAMERA: picture}, scene.instruction, state, chunk)
        push = [*generator.uniform(-1, 1, 3), actions[-1][GRIPPER]]
        length = int(generator.integers(_MAX_PUSH_STEPS + 1))
        for _ in range(length):
            scene.step(push)
        step += _SEGMENT_STEPS + length
