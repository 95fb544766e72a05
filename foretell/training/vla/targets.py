"""Finds which values of an action are absolute targets, and which value of the state measures each."""

import logging
import re
from collections.abc import Sequence

import numpy as np

from foretell.api.errors import OptionError
from foretell.media.demonstrations import Demonstrations
from foretell.training.vla.profile import Trajectories
from foretell.vla.profile import Feedback, measured_position

logger = logging.getLogger(__name__)

_MAX_ROWS = 4000  # on which actions and states are compared
_MAX_GAP = 0.35  # between a target and its measurement, as a share of the target's mean absolute deviation
_MIN_CORRELATION = 0.9  # of a target with a measurement in other units
_MIN_VELOCITY_CORRELATION = 0.7  # of a velocity with the change of a value of the state
_AT_REST = 0.05  # of a velocity's range: how near to 0 an episode starts it
_VELOCITY_NAME = re.compile(r"(?<![a-z])(vel|velocity|delta)(?![a-z])", re.IGNORECASE)
_TARGET_SUFFIX = ".pos"  # LeRobot's


def decide_absolute(data: Trajectories, source: Demonstrations, kind: str) -> list[Feedback | None]:
    """Apply `--actions`, and tell the user what was found. Refuses targets that nothing could limit."""
    names = source.action_names
    if kind == "relative":
        return [None] * len(names)
    actions = data.chunks[:, 0]
    # The state falls as a reversed joint's target rises, but also as a velocity towards a fixed goal does.
    homing = _velocities(data, names)[:, None] & (_correlations(actions, data.states) < 0)
    measurements = enumerate(find_absolute(data.states, actions))
    absolute = [None if found is None or homing[d, found.i] else found for d, found in measurements]
    others = [d for d, found in enumerate(absolute) if found is None]
    if kind == "absolute" and (joints := [names[d] for d in others if d not in source.grippers]):
        raise OptionError(f"--actions is absolute, but no value of the state follows {', '.join(joints)}")
    if kind == "auto" and (targets := find_unmeasured(data, absolute, names, source.grippers)):
        raise OptionError(
            "the actions may be absolute targets, but no value of the state follows"
            f" {', '.join(names[d] for d in targets)}, so nothing would limit the robot's first move. Record"
            " their measured values in the state, or give --actions unmeasured if they are displacements or"
            " velocities, or the robot limits its own moves"
        )
    state_names = source.state_names or [f"state[{i}]" for i in range(data.states.shape[1])]
    pairs = [
        name if name == state_names[found.i] else f"{name} by {state_names[found.i]}"
        for name, found in zip(names, absolute, strict=True)
        if found is not None
    ]
    if pairs:
        logger.info("These actions are absolute targets, which the state measures: %s", ", ".join(pairs))
    if others:
        logger.info(
            "No value of the state follows %s. If one is an absolute target, its first move has no limit",
            ", ".join(names[d] for d in others),
        )
    return absolute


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
    # Two arms may move alike, or two joints be still. Each then has its own place.
    np.fill_diagonal(gaps, gaps.diagonal() / 2 - 1e-12)
    nearest = gaps.argmin(1).tolist()
    gaps = np.abs(states[:, nearest] - actions).mean(0)
    switches = _switches(actions)
    close, loose = (
        [Feedback(i) if gaps[d] < _MAX_GAP * scale[d] else None for d, i in enumerate(nearest)]
        for scale in (spreads, np.maximum(spreads, np.median(spreads[spreads > 0] if spreads.any() else 0)))
    )
    correlations = _correlations(actions, states)
    fitted = [
        found
        or (
            _fit_units(states, actions[:, d], i, r)
            if abs(r := correlations[d, i]) >= _MIN_CORRELATION
            else None
        )
        for d, (found, i) in enumerate(zip(close, np.abs(correlations).argmax(1).tolist(), strict=True))
    ]
    # The weaker signs count only on a position-controlled robot: other units, and a joint that hardly moves.
    # A state that falls as an action rises is no sign of one, since a velocity towards a fixed goal has that.
    moving = [d for d in range(size) if spreads[d] > _MAX_GAP * np.median(spreads) and not switches[d]]
    if 2 * sum(each is not None and each.scale > 0 for each in (fitted[d] for d in moving)) > len(moving):
        close = [same_units or other_units for same_units, other_units in zip(loose, fitted, strict=True)]
    return _one_each(states, actions, [None if switches[d] else each for d, each in enumerate(close)])


def find_unmeasured(
    data: Trajectories, absolute: Sequence[Feedback | None], names: Sequence[str], grippers: Sequence[int]
) -> list[int]:
    """The values that no state measures, unless the data shows them to be displacements or velocities."""
    actions = data.chunks[:, 0]
    low, high = actions.min(0), actions.max(0)
    joints = np.array([d not in grippers for d in range(len(names))]) & ~_switches(actions)
    measured = np.array([found is not None for found in absolute])
    # Where the recordings cross a range in two steps, a limit on a step would stop nothing.
    smooth = high - low > 2 * data.max_step
    targets = (low * high > 0) | [name.endswith(_TARGET_SUFFIX) for name in names]
    velocities = _velocities(data, names)

    if (joints & measured).any():  # Beside targets, each other value must show that it is not one.
        suspects = smooth | targets
    else:  # The values are of one kind. A rotation's is seldom plain in the state, so half of them suffice.
        moving = joints & (high > low)
        first = actions[np.unique(data.episodes, return_index=True)[1]]
        at_rest = np.median(np.abs(first), axis=0) <= _AT_REST * (high - low)
        relative = at_rest[moving].all() or 2 * velocities[moving].sum() >= moving.sum()
        suspects = smooth & (targets | (not relative))
    return list(np.flatnonzero(joints & ~measured & suspects & ~velocities).tolist())


def _velocities(data: Trajectories, names: Sequence[str]) -> np.ndarray:
    """bool [size]: the values that their names, or else the data, show to be velocities or displacements."""
    actions = data.chunks[:, 0]
    named = np.array([bool(_VELOCITY_NAME.search(name)) for name in names])
    shown = _drives_state(data) & (actions.min(0) * actions.max(0) <= 0)
    return np.asarray((named | shown) & [not name.endswith(_TARGET_SUFFIX) for name in names])


def _drives_state(data: Trajectories) -> np.ndarray:
    """bool [size]: the values with which part of the state rises, as a position does with a velocity.

    A falling state is no sign, since a joint's velocity falls when its target is high.
    """
    rows = np.flatnonzero(data.episodes[1:] == data.episodes[:-1])
    if len(rows) < 2:
        return np.zeros(data.chunks.shape[2], bool)
    correlations = _correlations(data.chunks[rows, 0], data.states[rows + 1] - data.states[rows])
    return np.asarray(correlations.max(1, initial=0) > _MIN_VELOCITY_CORRELATION)


def _correlations(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """[m, n], from [rows, m] and [rows, n]. A constant column has 0."""
    covariances = (a - a.mean(0)).T @ (b - b.mean(0)) / len(a)
    return np.asarray(covariances / np.maximum(np.outer(a.std(0), b.std(0)), 1e-12))


def _switches(actions: np.ndarray) -> np.ndarray:
    """bool [size]. A switch, such as a gripper that is open or shut, is no target to approach in steps."""
    return np.array([len(np.unique(target)) == 2 for target in actions.T])


def _fit_units(states: np.ndarray, target: np.ndarray, i: int, correlation: float) -> Feedback:
    scale = float(np.sign(correlation) * target.std() / states[:, i].std())
    return Feedback(i, scale, float(target.mean() - scale * states[:, i].mean()))


def _one_each(states: np.ndarray, actions: np.ndarray, found: list[Feedback | None]) -> list[Feedback | None]:
    """A value of the state measures only the target that it is nearest to. Another just moves alike."""
    errors = np.abs(measured_position(found, states) - actions).mean(0)
    nearest_last = np.argsort(-errors / np.maximum(actions.std(0), 1e-12)).tolist()
    owners = {each.i: d for d in nearest_last if (each := found[d]) is not None}
    return [each if d in owners.values() else None for d, each in enumerate(found)]
