"""What a policy's training data shows of its robot: ranges, largest steps, and what an action means."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

logger = logging.getLogger(__name__)

_INFERRED_DEVIATIONS = 3.0  # from a state's mean to each end of its range
_INFERRED_STEP = 0.1  # of a joint's range. Recordings of SO-101 arms at 20 and 30 Hz have about this much.
_MAX_GAP = 0.5  # between the statistics of a target and of its measurement, in deviations
_MIN_FILL = 0.125  # a joint's deviation, as a share of its targets' range
_MIN_LEAN = 0.1  # of a range: how far from 0 its middle must be, to be unlike that of a velocity
_MIN_COSINE = 0.7  # between the mean pose and the middle of the ranges


class Feedback(NamedTuple):
    """Where the robot is along one absolute dimension, in the action's units: `scale * state[i] + offset`."""

    i: int
    scale: float = 1.0
    offset: float = 0.0


class Statistics(NamedTuple):
    """Of each value of a state or of an action, over a dataset."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray

    @property
    def switches(self) -> tuple[int, ...]:
        """The values that are always at one end of their range, as a gripper that is open or shut is."""
        largest_variance = (self.high - self.mean) * (self.mean - self.low)  # Only those reach it.
        is_switch = (self.high > self.low) & (self.deviation**2 > 0.95 * largest_variance)
        return tuple(np.flatnonzero(is_switch).tolist())


@dataclass(frozen=True, kw_only=True)
class RobotProfile:
    """A policy's file holds it as `dataclasses.asdict` gives it. `Limits` enforces it."""

    state_names: Sequence[str] = ()
    """Empty if the data names none."""
    state_low: Sequence[float]
    state_high: Sequence[float]
    action_low: Sequence[float]
    action_high: Sequence[float]
    max_step: Sequence[float]
    """The most that each value of an action changed from one step to the next."""
    absolute: Sequence[Feedback | None]
    """For each value of an action that is an absolute target, the part of the state that measures it."""
    max_lag: Sequence[float]
    """How far each absolute value's measurement trailed the action before it. The others have 0."""

    def __post_init__(self) -> None:
        feedback = [each for each in self.absolute if each is not None]
        size, state_size = len(self.absolute), len(self.state_low)
        if not (
            {len(self.action_low), len(self.action_high), len(self.max_step), len(self.max_lag)} == {size}
            and len(self.state_high) == state_size
            and len(self.state_names) in (0, state_size)
            and all(0 <= i < state_size and math.isfinite(scale + offset) for i, scale, offset in feedback)
            and np.less_equal(
                [*self.state_low, *self.action_low], [*self.state_high, *self.action_high]
            ).all()
            and all(value >= 0 for value in (*self.max_step, *self.max_lag))
        ):
            raise ValueError("the sizes or the ranges in its profile disagree")

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "RobotProfile":
        absolute = [None if each is None else Feedback(*each) for each in settings["absolute"]]
        return cls(**{**settings, "absolute": absolute})

    @classmethod
    def unknown(cls, size: int) -> "RobotProfile":
        """The profile of a policy that records nothing, and reads no state. It limits nothing."""
        return cls(
            state_low=(),
            state_high=(),
            action_low=[-math.inf] * size,
            action_high=[math.inf] * size,
            max_step=[math.inf] * size,
            absolute=[None] * size,
            max_lag=[0.0] * size,
        )

    @classmethod
    def infer(
        cls,
        state_mean: Sequence[float],
        state_deviation: Sequence[float],
        low: Sequence[float],
        high: Sequence[float],
        grippers: Sequence[int],
    ) -> "RobotProfile":
        """The profile of a file from Foretell 0.1.0, which has only these statistics.

        Its joints count as absolute if the state's values in the same places fit their ranges. A gripper,
        and a joint beyond the state's end, never do.
        """
        mean, spread = np.array(state_mean), _INFERRED_DEVIATIONS * np.array(state_deviation)
        joints = [d for d in range(min(len(low), len(mean))) if d not in grippers]
        if not (
            joints and _are_targets(*(np.take(each, joints) for each in (mean, state_deviation, low, high)))
        ):
            joints = []
        state_low, state_high = mean - spread, mean + spread
        for d in joints:  # A joint that seldom moves goes further than its deviation says.
            state_low[d], state_high[d] = min(state_low[d], low[d]), max(state_high[d], high[d])
        steps = {
            d: max(_INFERRED_STEP * (high[d] - low[d]), low[d] - mean[d], mean[d] - high[d]) for d in joints
        }
        return cls(
            state_low=state_low.tolist(),
            state_high=state_high.tolist(),
            action_low=low,
            action_high=high,
            max_step=[steps.get(d, math.inf) for d in range(len(low))],
            absolute=[Feedback(d) if d in joints else None for d in range(len(low))],
            max_lag=[steps.get(d, 0.0) for d in range(len(low))],
        )

    @classmethod
    def from_statistics(
        cls, state: Statistics, action: Statistics, known: Sequence[Feedback | None]
    ) -> "RobotProfile":
        """The profile of a LeRobot checkpoint. `known` has the targets that its settings show to be absolute.

        Others count as absolute if most values have about the mean and the deviation of the state's value in
        the same place. Those that do are then absolute, unless they are switches.
        """
        size, shared = len(action.low), min(len(action.low), len(state.low))
        sag = np.abs(action.mean[:shared] - state.mean[:shared])
        gaps = sag + np.abs(action.deviation[:shared] - state.deviation[:shared])
        scales = np.maximum(action.deviation, np.median(action.deviation))
        joints = [d for d in range(size) if d not in action.switches]
        followed = [d for d in joints if d < shared and gaps[d] < _MAX_GAP * scales[d]]
        followed = followed if 2 * len(followed) > len(joints) else []
        absolute = [Feedback(d) if d in followed else known[d] for d in range(size)]
        steps = _INFERRED_STEP * (action.high - action.low)
        steps[followed] = np.maximum(steps[followed], sag[followed])
        is_absolute = [each is not None for each in absolute]
        return cls(
            state_low=state.low.tolist(),
            state_high=state.high.tolist(),
            action_low=action.low.tolist(),
            action_high=action.high.tolist(),
            max_step=np.where(is_absolute, steps, math.inf).tolist(),
            absolute=absolute,
            max_lag=(steps * is_absolute).tolist(),
        )

    @property
    def is_absolute(self) -> np.ndarray:
        """bool [size]"""
        return np.array([each is not None for each in self.absolute])

    def warn_if_unmeasured(self, policy: str, grippers: Sequence[int]) -> None:
        """For a profile that was inferred, in which a target may have gone unrecognised."""
        low, high = np.array([self.action_low, self.action_high])
        others = [d for d, each in enumerate(self.absolute) if each is None and d not in grippers]
        centred = np.abs(low + high) / 2 <= _MIN_LEAN * (high - low)
        if others and (self.is_absolute.any() or not centred[others].all()):
            logger.warning(
                "%s does not record whether values %s of its actions are absolute targets, and its state does"
                " not show it. If they are, the robot's first move has no limit: train it again, or have"
                " the robot limit its own moves",
                policy,
                others,
            )

    def position(self, state: Sequence[float] | np.ndarray) -> np.ndarray:
        return measured_position(self.absolute, np.asarray(state, dtype=float))


def _are_targets(mean: np.ndarray, deviation: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether states of this mean and deviation followed actions of this range. Each is [joints].

    Velocities that were taken for targets would be forced towards the state's values, so it must be plain.
    """
    widths = high - low
    slack = _INFERRED_STEP * np.median(widths)  # A joint that is held still may sag.
    if not ((low - slack <= mean) & (mean <= high + slack)).all():
        return False
    if (low * high > 0).any():  # The range of a displacement or a velocity has 0 in it.
        return True
    # Otherwise the states must fill the ranges, and the ranges must lean from 0 the way that the pose does.
    moving = widths > slack
    if not moving.any():
        return False
    mean, deviation, middle = (each[moving] / widths[moving] for each in (mean, deviation, (low + high) / 2))
    sizes = np.linalg.norm([mean, middle], axis=1)
    return bool(
        deviation.max() <= 0.5 + _INFERRED_STEP  # Values within a range have at most a half.
        and np.median(deviation) >= _MIN_FILL
        and sizes.min() >= _MIN_LEAN * math.sqrt(len(mean))
        and mean @ middle >= _MIN_COSINE * sizes.prod()
    )


def measured_position(absolute: Sequence[Feedback | None], states: np.ndarray) -> np.ndarray:
    """[..., size], from [..., state size]: where the robot is in each absolute dimension, and 0 elsewhere."""
    position = np.zeros((*states.shape[:-1], len(absolute)))
    for d, feedback in enumerate(absolute):
        if feedback is not None:
            position[..., d] = feedback.scale * states[..., feedback.i] + feedback.offset
    return position
