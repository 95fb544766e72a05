"""What a policy is, and how its tokens become a robot's actions: one token a value, in 256 bins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from foretell.api.control import ControlOptions
from foretell.api.errors import OptionError
from foretell.decoding.jobs import Job
from foretell.models.llama import Llama
from foretell.vla.profile import RobotProfile

BINS = 256
BATCH_PICTURES = {"cpu": 1, "cuda": 16}
"""The most in an encoder's batch. One keeps a CPU busy, and more would only make the first robot wait."""

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class ActionSpace:
    values: np.ndarray
    """[size, bins], finite: each bin's distance from `origin`, in the robot's units. Rows never fall."""
    grippers: tuple[int, ...]
    """The dimensions that are grippers."""
    gripper_thresholds: tuple[float, ...]
    """For each gripper, the value above which it is in the upper half of its range."""
    profile: RobotProfile
    from_state: bool = False
    """Whether the tokens of an absolute target count from the robot's measured position, and not from 0."""

    @classmethod
    def uniform(
        cls,
        low: Sequence[float],
        high: Sequence[float],
        grippers: Sequence[int],
        profile: RobotProfile | None = None,
    ) -> "ActionSpace":
        thresholds = tuple((low[dimension] + high[dimension]) / 2 for dimension in grippers)
        profile = profile or RobotProfile.unknown(len(low))
        return cls(np.linspace(low, high, BINS, axis=1), tuple(grippers), thresholds, profile)

    @classmethod
    def from_settings(
        cls, low: Sequence[float], high: Sequence[float], grippers: Sequence[int], profile: Mapping[str, Any]
    ) -> "ActionSpace":
        """The space of a trained policy. `Dataset.action_settings` gives the arguments, for its file.

        An absolute target's middle bin is the measured position. The bins widen from there to `low` and
        `high`, so that an arm can hold still exactly, and yet reach far by the end of a chunk.
        """
        robot = RobotProfile.from_settings(profile)
        space, middle = cls.uniform(low, high, grippers, robot), BINS // 2
        below, above = np.linspace(1, 0, middle + 1)[:-1] ** 2, np.linspace(0, 1, middle) ** 2
        offsets = np.concatenate([np.outer(low, below), np.outer(high, above)], 1)
        thresholds = tuple(
            (robot.action_low[d] + robot.action_high[d]) / 2 if robot.absolute[d] else threshold
            for d, threshold in zip(grippers, space.gripper_thresholds, strict=True)
        )
        values = np.where(robot.is_absolute[:, None], offsets, space.values)
        return cls(values, space.grippers, thresholds, robot, from_state=True)

    @property
    def size(self) -> int:
        return len(self.values)

    @property
    def bins(self) -> int:
        return int(self.values.shape[1])

    @property
    def averaged(self) -> np.ndarray:
        """bool [size]: the values that decode as their expected bin. See `peak_at_mean`."""
        return np.where(self.from_state, self.profile.is_absolute, False)

    def per_dimension(self, option: str, values: Sequence[T], default: T) -> list[T]:
        """Broadcast an option's values. A gripper always has the default."""
        if len(values) not in (0, 1, size := self.size):
            raise OptionError(f"{option} has {len(values)} values, and this policy's actions have {size}")
        return [
            values[d % len(values)] if values and d not in self.grippers else default for d in range(size)
        ]

    def origin(self, state: Sequence[float] | np.ndarray) -> np.ndarray:
        """[..., size], from [..., state size]: what the bins count from."""
        position = self.profile.position(state)
        return position if self.from_state else np.zeros_like(position)

    def encode(self, actions: np.ndarray, origin: np.ndarray | float = 0.0) -> np.ndarray:
        """The nearest bins of actions [..., size]."""
        edges, offsets = (self.values[:, 1:] + self.values[:, :-1]) / 2, actions - origin
        return np.stack([np.searchsorted(row, offsets[..., d]) for d, row in enumerate(edges)], -1)

    def decode(self, tokens: Sequence[int] | np.ndarray, origin: np.ndarray | float = 0.0) -> np.ndarray:
        """[steps, size]"""
        bins = np.array(tokens, dtype=int).reshape(-1, self.size)
        return np.asarray(np.take_along_axis(self.values.T, bins, 0) + origin)

    def rebase(self, tokens: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """The tokens [steps, size] that mean from the origin `new` what these mean from `old`."""
        moved = old != new
        return np.where(moved, self.encode(self.decode(tokens, old), new), tokens) if moved.any() else tokens


def expected_bins(logits: Tensor) -> Tensor:
    """[...], from [..., BINS]"""
    return logits.float().softmax(-1) @ torch.arange(BINS, dtype=torch.float32, device=logits.device)


def peak_at_mean(logits: Tensor, where: Tensor) -> Tensor:
    """Logits [..., BINS] whose largest is at the expected bin, in the rows that bool `where` [...] marks.

    A joint is at rest in most frames, and its moves spread over many bins. So its likeliest bin is nearly
    always that of holding still, even when it is more likely to move than not.
    """
    distances = (torch.arange(BINS, device=logits.device) - expected_bins(logits)[..., None]).abs()
    return torch.where(where[..., None], -distances.to(logits.dtype), logits)


class PromptEmbeddings(NamedTuple):
    """The decoder's input, in three runs of [rows, width]. The last row predicts the first action token."""

    before: Tensor
    visual: Tensor
    after: Tensor


Encoding = Job[PromptEmbeddings]
"""An observation's way through the encoders, not yet started. It shares their batches with other robots."""


class Policy(Protocol):
    name: str
    decoder: Llama
    """Its vocabulary is the 256 bins, from the lowest value. That of VLA-0 is the tokens that spell a bin."""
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
    """An action space under one robot's gripper convention and tolerance."""

    def __init__(self, space: ActionSpace, options: ControlOptions) -> None:
        self.space, self._gripper_values = space, options.gripper_values
        if options.gripper_values and not space.grippers:
            raise OptionError("gripper_values was given, and this policy's actions have no gripper")
        self.radii = tuple(space.per_dimension("tolerance", options.tolerance, 0))
        if len(options.tolerance) > 1 and options.tolerance != self.radii:
            raise OptionError(f"tolerance must be 0 for a gripper, which is dimension {list(space.grippers)}")

    def encode(self, actions: np.ndarray, origin: np.ndarray | float = 0.0) -> list[int]:
        space, actions = self.space, actions.copy()
        if self._gripper_values:
            for d, threshold in zip(space.grippers, space.gripper_thresholds, strict=True):
                to_low, to_high = (np.abs(actions[:, d] - value) for value in self._gripper_values)
                top = space.profile.action_high[d] if space.profile.absolute[d] else space.values[d, -1]
                actions[:, d] = np.where(to_high < to_low, top, 2 * threshold - top)
        return list(space.encode(actions, origin).flatten().tolist())

    def decode(self, tokens: Sequence[int], origin: np.ndarray | float = 0.0) -> np.ndarray:
        """[steps, size]"""
        space, actions = self.space, self.space.decode(tokens, origin)
        if values := self._gripper_values:
            upper = actions[:, space.grippers] > space.gripper_thresholds
            actions[:, space.grippers] = np.where(upper, values[1], values[0])
        return actions
