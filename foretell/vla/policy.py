"""What a policy is, and how its tokens become a robot's actions: one token a value, in 256 bins."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from PIL.Image import Image
from torch import Tensor

from foretell.api.control import ControlOptions
from foretell.api.errors import OptionError
from foretell.models.llama import Llama

BINS = 256

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class ActionSpace:
    values: np.ndarray
    """[size, BINS], finite: each bin's value, in the robot's units. They never fall along a row."""
    grippers: tuple[int, ...]
    """The dimensions that are grippers."""
    gripper_thresholds: tuple[float, ...]
    """For each gripper, the value above which it is in the upper half of its range."""

    @classmethod
    def uniform(cls, low: Sequence[float], high: Sequence[float], grippers: Sequence[int]) -> "ActionSpace":
        thresholds = tuple((low[dimension] + high[dimension]) / 2 for dimension in grippers)
        return cls(np.linspace(low, high, BINS, axis=1), tuple(grippers), thresholds)

    @property
    def size(self) -> int:
        return len(self.values)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """The nearest bins of actions [steps, size]."""
        edges = (self.values[:, 1:] + self.values[:, :-1]) / 2
        return np.stack([np.searchsorted(row, actions[:, d]) for d, row in enumerate(edges)], 1)

    def decode(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        """[steps, size]"""
        return np.take_along_axis(self.values.T, np.array(tokens, dtype=int).reshape(-1, self.size), 0)


class PromptEmbeddings(NamedTuple):
    """The decoder's input, in three runs of [rows, width]. The last row predicts the first action token."""

    before: Tensor
    visual: Tensor
    after: Tensor


Encoding = Generator[None, None, PromptEmbeddings]
"""An observation's way through the encoders, not yet started. It runs on the engine's thread, in slices."""


class Policy(Protocol):
    name: str
    decoder: Llama
    """Its vocabulary is the 256 bins, from the lowest value."""
    cameras: tuple[str, ...]
    """Empty if it takes one picture, of any name."""
    state_size: int
    """0 if it reads no state."""
    horizon: int
    """Actions in a chunk, unless the options say otherwise."""
    max_horizon: int
    action_positions: Tensor | None
    """[action tokens, width]: learned position embeddings, added to each action token in turn."""

    def action_space(self, norm_key: str | None) -> ActionSpace:
        """Raises an `OptionError` that names `norm_key`, if it is unknown or needed."""

    def preprocess(self, images: Sequence[Image], instruction: str, state: Sequence[float]) -> Encoding:
        """Any thread may call this. The images are in the order of `cameras`, and the sizes are checked.

        Raises an `InputError` that names the field.
        """

    def dummy_input(self) -> Encoding:
        """Any observation that it would take, to warm it up."""


class ActionTokenizer:
    """An action space under one robot's gripper convention, tolerance and limits."""

    def __init__(self, space: ActionSpace, options: ControlOptions) -> None:
        self.space, self._options = space, options
        if options.gripper_values and not space.grippers:
            raise OptionError("gripper_values was given, and this policy's actions have no gripper")
        self.radii = tuple(self._per_dimension("tolerance", options.tolerance, 0))
        if len(options.tolerance) > 1 and options.tolerance != self.radii:
            raise OptionError(f"tolerance must be 0 for a gripper, which is dimension {list(space.grippers)}")
        self._max_action = np.array(self._per_dimension("max_action", options.max_action, np.inf))
        self._max_change = np.array(self._per_dimension("max_change", options.max_change, np.inf))

    def _per_dimension(self, option: str, values: Sequence[T], default: T) -> list[T]:
        """Broadcast an option's values. A gripper always has the default."""
        size, grippers = self.space.size, self.space.grippers
        if len(values) not in (0, 1, size):
            raise OptionError(f"{option} has {len(values)} values, and this policy's actions have {size}")
        return [values[d % len(values)] if values and d not in grippers else default for d in range(size)]

    def encode(self, actions: np.ndarray) -> list[int]:
        space, actions = self.space, actions.copy()
        if self._options.gripper_values:
            for d, threshold in zip(space.grippers, space.gripper_thresholds, strict=True):
                to_low, to_high = (np.abs(actions[:, d] - value) for value in self._options.gripper_values)
                top = space.values[d, -1]
                actions[:, d] = np.where(to_high < to_low, top, 2 * threshold - top)
        return list(space.encode(actions).flatten().tolist())

    def decode(self, tokens: Sequence[int]) -> np.ndarray:
        """[steps, size]"""
        space, actions = self.space, self.space.decode(tokens)
        if values := self._options.gripper_values:
            upper = actions[:, space.grippers] > space.gripper_thresholds
            actions[:, space.grippers] = np.where(upper, values[1], values[0])
        return actions

    def clip(self, actions: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
        """Apply `max_change`, then `max_action`. `previous` is the action of the step before, if known."""
        if not (self._options.max_action or self._options.max_change):
            return actions
        clipped = actions.copy()
        for action in clipped:
            if previous is not None:
                action.clip(previous - self._max_change, previous + self._max_change, out=action)
            previous = action.clip(-self._max_action, self._max_action, out=action)
        return clipped
