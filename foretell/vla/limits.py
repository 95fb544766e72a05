"""The limits on what a robot is told to do: those of the policy's training data, and the request's own."""

from collections.abc import Sequence

import numpy as np

from foretell.api.control import ControlOptions
from foretell.api.errors import InputError
from foretell.vla.policy import ActionSpace

# A joint that hardly moved in the data has its margin measured on this share of the median joint's range.
_MIN_WIDTH = 0.2


class Limits:
    def __init__(self, space: ActionSpace, options: ControlOptions) -> None:
        self._profile = profile = space.profile
        self._margin, self._absolute = options.state_margin, profile.is_absolute
        self._low, self._high = np.array([profile.action_low, profile.action_high], dtype=float)
        self._max_action = np.array(space.per_dimension("max_action", options.max_action, np.inf))
        steps = _scaled(np.array(profile.max_step, dtype=float), options.step_margin)
        if options.gripper_values:  # They replace a gripper's values, so the data says nothing about them.
            grippers = list(space.grippers)
            self._low[grippers], self._high[grippers], steps[grippers] = -np.inf, np.inf, np.inf
            self._absolute[grippers] = False
        self.max_change = np.minimum(steps, space.per_dimension("max_change", options.max_change, np.inf))
        """[size]: the most that each value may change in a step."""

    def start(self, state: Sequence[float], scheduled: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
        """[size]: the values from which the first new action is a step. NaN where that is not known.

        `previous` is the action that was sent for the step before the observation's. Raises an `InputError`
        if the observation allows no safe action.
        """
        profile, absolute = self._profile, self._absolute
        if outside := self._far_outside(np.array(state), profile.state_low, profile.state_high):
            i, reason = outside[0]
            name = f" ({profile.state_names[i]})" if profile.state_names else ""
            raise InputError(f"state[{i}]{name} {reason}; check its units, or raise state_margin")
        for row, action in enumerate(scheduled):
            for d, reason in self._far_outside(action, profile.action_low, profile.action_high):
                if absolute[d]:
                    raise InputError(
                        f"scheduled[{row}][{d}] {reason}; check its units, or raise state_margin"
                    )

        position = profile.position(state)
        if len(scheduled):  # The robot goes there whatever the reply.
            start = scheduled[-1]
        elif previous is None:
            start = np.where(absolute, position, np.nan)
        else:  # An arm that was blocked, stopped or moved by hand is not where it was last told to be.
            near = previous.clip(position - profile.max_lag, position + profile.max_lag)
            start = np.where(absolute, near, previous)
        for d in np.flatnonzero(absolute & (np.abs(start) > self._max_action + self.max_change)).tolist():
            raise InputError(
                f"state puts value {d} of the action at {start[d]:.6g}, which is more than a step beyond"
                f" max_action, {self._max_action[d]:.6g}"
            )
        return np.asarray(np.where(absolute, start, start.clip(self._low, self._high)))

    def clip(self, actions: np.ndarray, start: np.ndarray) -> np.ndarray:
        """[steps, size]. An arm outside the data's range goes no further, nor is it pulled in."""
        clipped, previous = actions.clip(np.fmin(self._low, start), np.fmax(self._high, start)), start
        if np.isinf(self.max_change).all():
            return np.asarray(clipped.clip(-self._max_action, self._max_action))
        for action in clipped:
            # Unlike `clip`, these two ignore a bound that is NaN.
            stepped = np.fmin(np.fmax(action, previous - self.max_change), previous + self.max_change)
            previous = stepped.clip(-self._max_action, self._max_action, out=action)
        return np.asarray(clipped)

    def _far_outside(
        self, values: np.ndarray, low: Sequence[float], high: Sequence[float]
    ) -> list[tuple[int, str]]:
        """The index of each value that is beyond the margin around its range, and that fact in words."""
        if not len(low):
            return []
        widths = np.subtract(high, low)
        excess = np.maximum(np.subtract(low, values), np.subtract(values, high))
        if (excess <= 0).all():
            return []
        margins = _scaled(np.maximum(widths, _MIN_WIDTH * np.median(widths)), self._margin)
        return [
            (i, f"is {values[i]:.6g}, far outside the training data's {low[i]:.6g} to {high[i]:.6g}")
            for i in np.flatnonzero(excess > margins).tolist()
        ]


def _scaled(sizes: np.ndarray, margin: float) -> np.ndarray:
    """An infinite margin lifts the limit even where the size is 0."""
    return sizes * margin if np.isfinite(margin) else np.full(len(sizes), np.inf)
