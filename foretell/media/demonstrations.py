"""Episodes of a robot at work, as training and replay read them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from PIL.Image import Image


class Moment(NamedTuple):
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
        """Changes when the moments do."""

    @property
    def grippers(self) -> tuple[int, ...]:
        """Of an action's dimensions."""

    def moments(self) -> Iterator[Moment]:
        """In order of episode and step. All have the same cameras and sizes."""
