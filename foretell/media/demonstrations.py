"""Recorded robot episodes, as training and replay read them, from a dataset or from the simulator."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from PIL.Image import Image

from foretell.api.errors import OptionError

_RANGE = r"\s*\d{1,18}\s*(-\s*\d{1,18}\s*)?"
EPISODES_PATTERN = (rf"(?a)(?!\s*0+\s*$){_RANGE}(,{_RANGE})*,?", "a count from 1, or a list such as 0-19,25")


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

    def actions_since(self, last: "Moment | None") -> np.ndarray:
        """[steps, action size]: those from an earlier moment up to this one. Empty if they are not known."""
        if last is None or last.episode != self.episode or self.step - last.step > len(last.actions):
            return self.actions[:0]
        return last.actions[: self.step - last.step]


class Demonstrations(Protocol):
    @property
    def identity(self) -> str:
        """A cache key, which changes when the data does."""

    @property
    def grippers(self) -> tuple[int, ...]:
        """The dimensions of an action that drive a gripper."""

    @property
    def action_names(self) -> tuple[str, ...]: ...

    @property
    def state_names(self) -> tuple[str, ...]:
        """Empty if the data names none."""

    def moments(self) -> Iterator[Moment]:
        """In order of episode and step. All have the same cameras and sizes."""


def select_episodes(selection: str, numbers: Sequence[int]) -> list[int]:
    """Those of the sorted `numbers` that `0-19,25` names. A bare N is the first N, and `25,` is one."""
    if not re.fullmatch(EPISODES_PATTERN[0], selection):
        raise OptionError(f"episodes must be {EPISODES_PATTERN[1]}, not {selection!r:.80}")
    if selection.strip().isdigit():
        return list(numbers[: int(selection)])
    ranges = [[int(end) for end in part.split("-")] for part in selection.rstrip(",").split(",")]
    for ends in ranges:
        if ends[0] > ends[-1]:
            raise OptionError(f"episodes {ends[0]}-{ends[-1]} is backwards: put the lower number first")
        if missing := [end for end in ends if end not in numbers]:
            raise OptionError(
                f"there is no episode {missing[0]}; they run from {numbers[0]} to {numbers[-1]}"
            )
    return [number for number in numbers if any(ends[0] <= number <= ends[-1] for ends in ranges)]
