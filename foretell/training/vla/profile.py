"""Measures a robot's profile in its demonstrations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foretell.vla.profile import Feedback, RobotProfile, measured_position

_LAG_QUANTILE = 0.99  # It leaves out the first frames, in which a follower arm catches up with its leader.


class Trajectories(NamedTuple):
    """A row is one step of an episode. An episode's rows are together, and in order."""

    states: np.ndarray
    """[rows, state size]"""
    chunks: np.ndarray
    """[rows, horizon, size]"""
    previous: np.ndarray
    """[rows, size]: the action of the step before, or NaN."""
    episodes: np.ndarray
    """[rows]"""
    max_step: np.ndarray
    """[size]: the most that each value changed in a step."""


def measure_profile(
    data: Trajectories, absolute: Sequence[Feedback | None], state_names: Sequence[str]
) -> RobotProfile:
    states, chunks, previous, _, max_step = data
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
