"""Recorded robot episodes, as training and replay read them, from a dataset or from the simulator."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from PIL.Image import Image


class Moment(NamedTuple):
    """One step of an episode: an observation, and the actions that followed it."""

    episode: int
    step: int
    images: Mapping[str, Image]
    """RGB, by camera."""
    instruction: str
    state: np.ndarray
    """[state size]. It is empty if the robot reports none."""
    actions: np.ndarray
    """[steps, action size]: what the demonstrator did from this step on. There is at least one."""


class Demonstrations(Protocol):
    @property
    def identity(self) -> str:
        """A cache key, which changes when the data does."""

    @property
    def grippers(self) -> tuple[int, ...]:
        """The dimensions of an action that drive a gripper."""

    def moments(self) -> Iterator[Moment]:
        """In order of episode and step. All have the same cameras and sizes."""
