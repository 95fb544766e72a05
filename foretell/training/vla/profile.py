"""Measures a robot's profile in its demonstrations, and finds which actions are absolute targets."""

from collections.abc import Sequence

import numpy as np

from foretell.vla.profile import Feedback, RobotProfile, measured_position

_MAX_ROWS = 4000  # on which actions and states are compared
_MAX_GAP = 0.35  # between a target and its measurement, as a share of the target's mean absolute deviation
_MIN_CORRELATION = 0.9  # of a target with a measurement in other units
_LAG_QUANTILE = 0.99  # It leaves out the first frames, in which a follower arm catches up with its leader.


def find_absolute(states: np.ndarray, actions: np.ndarray) -> list[Feedback | None]:
    """For each dimension of actions [rows, size], the value of the state that follows it, if there is one.

    The values need not be in the same order, and a state may have more of them.
    """
    stride, size = -(-len(actions) // _MAX_ROWS), actions.shape[1]
    states, actions = states[::stride], actions[::stride]
    if not states.shape[1]:
        return [None] * size
    spreads = np.abs(actions - actions.mean(0)).mean(0)
    gaps = np.stack([np.abs(states - target[:, None]).mean(0) for target in actions.T])  # [size, state size]
    np.fill_diagonal(gaps, gaps.diagonal() / 2)  # Two arms may move alike. Each then has its own place.
    nearest = gaps.argmin(1).tolist()
    gaps = np.abs(states[:, nearest] - actions).mean(0)
    switches = _switches(actions)
    close, loose = (
        [Feedback(i) if gaps[d] < _MAX_GAP * scale[d] else None for d, i in enumerate(nearest)]
        for scale in (spreads, np.maximum(spreads, np.median(spreads[spreads > 0] if spreads.any() else 0)))
    )
    fitted = [found or _fit_units(states, target) for found, target in zip(close, actions.T, strict=True)]
    # The weaker signs, other units and a joint that hardly moves, count only on a position-controlled robot.
    moving = [d for d in range(size) if spreads[d] > _MAX_GAP * np.median(spreads) and not switches[d]]
    if 2 * sum(fitted[d] is not None for d in moving) > len(moving):
        close = [same_units or other_units for same_units, other_units in zip(loose, fitted, strict=True)]
    return [None if switch else found for switch, found in zip(switches, close, strict=True)]


def looks_absolute(actions: np.ndarray, max_step: np.ndarray) -> np.ndarray:
    """bool [size]: the dimensions of actions [rows, size] that look like targets, even without a state.

    They cross their range in several steps, and it leaves out 0, which that of a velocity would not.
    """
    low, high = actions.min(0), actions.max(0)
    return np.asarray((low * high > 0) & (high - low > 2 * max_step) & ~_switches(actions))


def _switches(actions: np.ndarray) -> np.ndarray:
    """bool [size]. A switch, such as a gripper that is open or shut, is no target to approach in steps."""
    return np.array([len(np.unique(target)) == 2 for target in actions.T])


def _fit_units(states: np.ndarray, target: np.ndarray) -> Feedback | None:
    """A state that rises with the target. One that falls may be that of a velocity towards a fixed goal."""
    covariances = (target - target.mean()) @ (states - states.mean(0)) / len(target)
    correlations = covariances / np.maximum(states.std(0) * target.std(), 1e-12)
    if correlations[i := int(correlations.argmax())] < _MIN_CORRELATION:
        return None
    scale = float(target.std() / states[:, i].std())
    return Feedback(i, scale, float(target.mean() - scale * states[:, i].mean()))


def measure_profile(
    states: np.ndarray,
    chunks: np.ndarray,
    previous: np.ndarray,
    max_step: np.ndarray,
    absolute: Sequence[Feedback | None],
    state_names: Sequence[str],
) -> RobotProfile:
    """`chunks` is [rows, horizon, size]. `previous` has each row's action of the step before, or NaN."""
    position, is_absolute = measured_position(absolute, states), [each is not None for each in absolute]
    last_targets = np.where(np.isnan(previous), position, previous)
    lag = np.quantile(np.abs(last_targets - position), _LAG_QUANTILE, axis=0)
    # A joint that is held still may sag. One step must be able to lift it back to its target.
    sag = np.median(np.abs(chunks[:, 0] - position), axis=0)
    return RobotProfile(
        state_names=list(state_names),
        state_low=states.min(0).tolist(),
        state_high=states.max(0).tolist(),
        action_low=chunks.min((0, 1)).tolist(),
        action_high=chunks.max((0, 1)).tolist(),
        max_step=np.maximum(max_step, sag * is_absolute).tolist(),
        absolute=list(absolute),
        max_lag=(lag * is_absolute).tolist(),
    )
