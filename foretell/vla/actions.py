"""Between a robot's actions and a policy's tokens: one token a value, and 256 bins."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from foretell.api.control import ControlOptions
from foretell.api.errors import OptionError

BINS = 256

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class ActionSpace:
    values: np.ndarray
    """[size, BINS], finite: each bin's value, in the robot's units. They never fall along a row."""
    grippers: tuple[int, ...]
    middles: tuple[float, ...]
    """For each gripper, the value above which it is in the upper half of its range."""

    @classmethod
    def between(cls, low: Sequence[float], high: Sequence[float], grippers: Sequence[int]) -> "ActionSpace":
        middles = tuple((low[dimension] + high[dimension]) / 2 for dimension in grippers)
        return cls(np.linspace(low, high, BINS, axis=1), tuple(grippers), middles)

    @property
    def size(self) -> int:
        return len(self.values)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """The nearest bins of [steps, size]."""
        edges = (self.values[:, 1:] + self.values[:, :-1]) / 2
        return np.stack([np.searchsorted(row, actions[:, d]) for d, row in enumerate(edges)], 1)

    def decode(self, tokens: Sequence[int]) -> np.ndarray:
        """[steps, size]"""
        return np.take_along_axis(self.values.T, np.array(tokens, dtype=int).reshape(-1, self.size), 0)


class Robot:
    """An action space under one robot's gripper convention and limits."""

    def __init__(self, space: ActionSpace, options: ControlOptions) -> None:
        self.space, self._gripper_values = space, options.gripper_values
        if options.gripper_values and not space.grippers:
            raise OptionError("gripper_values was given, and this policy's actions have no gripper")
        self.radii = tuple(self._spread("tolerance", options.tolerance, 0))
        if len(options.tolerance) > 1 and options.tolerance != self.radii:
            raise OptionError(f"tolerance must be 0 for a gripper, which is dimension {list(space.grippers)}")
        self._most = np.array(self._spread("max_action", options.max_action, np.inf))
        self._change = np.array(self._spread("max_change", options.max_change, np.inf))
        self._limited = bool(options.max_action or options.max_change)

    def _spread(self, name: str, values: Sequence[T], free: T) -> list[T]:
        size = self.space.size
        if len(values) not in (0, 1, size):
            raise OptionError(f"{name} has {len(values)} values, and this policy's actions have {size}")
        return [
            values[d % len(values)] if values and d not in self.space.grippers else free for d in range(size)
        ]

    def tokens(self, actions: np.ndarray) -> list[int]:
        """The inverse of `actions`."""
        space, own = self.space, actions.copy()
        for d, middle in zip(space.grippers, space.middles, strict=True) if self._gripper_values else ():
            low, high = (np.abs(actions[:, d] - value) for value in self._gripper_values)
            own[:, d] = np.where(high < low, space.values[d, -1], 2 * middle - space.values[d, -1])
        return list(space.encode(own).flatten().tolist())

    def actions(self, tokens: Sequence[int]) -> np.ndarray:
        space, actions = self.space, self.space.decode(tokens)
        for d, middle in zip(space.grippers, space.middles, strict=True) if self._gripper_values else ():
            actions[:, d] = np.where(actions[:, d] > middle, self._gripper_values[1], self._gripper_values[0])
        return actions

    def limit(self, actions: np.ndarray, before: np.ndarray | None) -> np.ndarray:
        """`before` is the action of the step before, if it is known. `max_action` has the last word."""
        if not self._limited:
            return actions
        limited = actions.copy()
        for action in limited:
            if before is not None:
                action.clip(before - self._change, before + self._change, out=action)
            before = action.clip(-self._most, self._most, out=action)
        return limited
