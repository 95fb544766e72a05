"""Demonstrations by Meta-World's scripted experts."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from PIL import Image

from foretell.media.demonstrations import Moment
from foretell.sim.scene import Scene
from foretell.sim.tasks import CAMERA, GRIPPER, MOST_STEPS, TASKS

_AHEAD = 8  # actions of each moment
_SEEN, _STRETCH = (0, 3, 6), 14  # within each stretch of the expert's steps, those that become moments
_LONGEST_PUSH = 6
_TRAINING = 1  # a rollout's seeds have 0 here, so none is among these


@dataclass(frozen=True)
class Experts:
    """Between stretches of the expert's work the hand is pushed at random, so that recovery is shown too."""

    episodes: int
    """For each task."""
    grippers = (GRIPPER,)

    @property
    def identity(self) -> str:
        return f"metaworld-2-{self.episodes}"

    def moments(self) -> Iterator[Moment]:
        for number, task in enumerate(TASKS):
            with closing(Scene(task)) as scene:
                for seed in range(self.episodes):
                    generator = np.random.default_rng([_TRAINING, number, seed])
                    yield from _episode(scene, generator, seed * len(TASKS) + number)


def _episode(scene: Scene, generator: np.random.Generator, episode: int) -> Iterator[Moment]:
    scene.reset(generator)
    step, done = 0, False
    while not done and step < MOST_STEPS:
        seen, actions = {}, []
        for offset in range(_STRETCH):
            if offset in _SEEN and not done:
                seen[offset] = Image.fromarray(scene.picture()), scene.state
            actions.append(scene.expert_action())
            done |= scene.step(actions[-1])
        for offset, (picture, state) in seen.items():
            ahead = np.array(actions[offset : offset + _AHEAD])
            yield Moment(episode, step + offset, {CAMERA: picture}, scene.instruction, state, ahead)
        push, length = (
            [*generator.uniform(-1, 1, 3), actions[-1][GRIPPER]],
            generator.integers(_LONGEST_PUSH + 1),
        )
        for _ in range(length):
            scene.step(push)
        step += _STRETCH + int(length)
