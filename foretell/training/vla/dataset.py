"""A robot's demonstrations as arrays, cached on disk, with some episodes held out. Any policy can use it."""

import json
import logging
import math
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foretell.api.errors import OptionError
from foretell.api.extras import require_extra
from foretell.media.demonstrations import Demonstrations
from foretell.media.lerobot import LeRobotDataset
from foretell.training.data import cached, digest
from foretell.training.run import Run
from foretell.training.vla.columns import Preprocess, read_columns
from foretell.training.vla.profile import Trajectories, measure_profile
from foretell.training.vla.targets import decide_absolute
from foretell.vla.policy import BINS, ActionSpace

logger = logging.getLogger(__name__)

EXPERT_EPISODES = 200  # for each task
HORIZON = 8  # the default, and the most that the experts record

_MAX_FRAMES = 50_000  # a longer dataset is subsampled at even steps
_OUTLIERS = 0.001  # the share of an action dimension's values that lies beyond each end of its bins
# One episode in 10 is held out. Beyond 300 episodes, it is about 30 of them, and at least one in 40.
_HOLD_OUT_EVERY, _HELD_OUT_EPISODES = (10, 40), 30
_MAX_HELD_OUT_VALUES = 32_768  # in the chunks that are measured, which are taken at even steps


class Dataset:
    def __init__(self, run: Run, horizon: int, preprocess: Preprocess) -> None:
        source = _open_demonstrations(run, horizon)
        self.identity = f"{source.identity}-{horizon}-{preprocess.__qualname__}"
        path = run.work / f"moments-2-{digest(self.identity)[:16]}.safetensors"
        columns = cached(path, lambda: read_columns(source, horizon, preprocess))
        self._source, self._kind = source, run.actions
        self.cameras: list[str]
        self.instructions: list[str]
        """Each wording once, as it was recorded."""
        self.cameras, self.instructions, skipped = json.loads(columns["names"].numpy().tobytes())
        self.pixels, self.instruction_ids = columns["pixels"], columns["instructions"]
        self.states, self.actions = columns["states"].numpy(), columns["actions"].numpy()
        """[rows, state size], and [rows, horizon, size]: the chunk that followed."""
        self.lengths = columns["lengths"].numpy()
        """[rows]: how many of a chunk's actions come before its episode's end."""
        self.previous = columns["previous"].numpy()
        """[rows, size]: the action of the step before, or NaN."""
        self._episodes, self._steps = columns["episodes"].numpy(), columns["steps"].numpy()
        self._max_step = columns["max_steps"].numpy().max(0)

        for number, reason in skipped:
            logger.warning("Left out episode %d: %s", number, reason)
        self.skipped_episodes = [number for number, _ in skipped]
        numbers, first_rows = np.unique(self._episodes, return_index=True)
        if len(numbers) < 2:
            raise OptionError(f"training needs two episodes, and has one from {run.data}")
        self.held_out_episodes = numbers[hold_out(self.instruction_ids.numpy()[first_rows])].tolist()
        held_out = np.isin(self._episodes, self.held_out_episodes)
        stride = math.ceil(held_out.sum() * self.actions[0].size / _MAX_HELD_OUT_VALUES)
        self.val_rows: list[int] = np.flatnonzero(held_out)[::stride].tolist()
        self.train_rows: list[int] = np.flatnonzero(~held_out).tolist()

    def action_settings(self) -> dict[str, Any]:
        """The arguments of `ActionSpace.from_settings` for a new policy, to be stored in its file."""
        source = self._source
        data = Trajectories(self.states, self.actions, self.previous, self._episodes, self._max_step)
        profile = measure_profile(data, decide_absolute(data, source, self._kind), source.state_names)
        offsets = self.actions - profile.position(self.states)[:, None]
        low, high = np.quantile(offsets, [_OUTLIERS, 1 - _OUTLIERS], axis=(0, 1))
        low, high = np.where(profile.is_absolute, [low.clip(max=0), high.clip(min=0)], [low, high]).tolist()
        return {"low": low, "high": high, "grippers": list(source.grippers), "profile": asdict(profile)}

    def tokenize(self, space: ActionSpace) -> tuple[Tensor, Tensor]:
        """Two tensors of [rows, horizon * size]: each row's chunk, and the first guess at it.

        As in a control stream, the guess is the previous row's chunk, shifted to this step.
        """
        steps, episodes, horizon = self._steps, self._episodes, self.actions.shape[1]
        origins = space.origin(self.states)[:, None]
        shifted = ((steps - np.roll(steps, 1))[:, None] + np.arange(horizon)).clip(0, horizon - 1)
        previous = np.take_along_axis(np.roll(self.actions, 1, 0), shifted[..., None], 1)
        tokens, guess = (
            torch.from_numpy(space.encode(a, origins)).flatten(1) for a in (self.actions, previous)
        )
        guess[episodes != np.roll(episodes, 1)] = BINS // 2  # an episode's first step
        return tokens, guess


def hold_out(tasks: np.ndarray) -> np.ndarray:
    """The indices of the episodes to hold out, given each one's task. They are spread evenly over the tasks.

    A task's only episode is trained on, unless most episodes have an instruction of their own.
    """
    order = np.argsort(tasks, kind="stable")
    shared = order[np.bincount(tasks)[tasks[order]] > 1]
    every = int(np.clip(len(tasks) // _HELD_OUT_EPISODES, *_HOLD_OUT_EVERY))
    return np.sort((shared if 2 * len(shared) >= len(tasks) else order)[1::every])


def _open_demonstrations(run: Run, horizon: int) -> Demonstrations:
    if run.data is not None:
        every = math.ceil(LeRobotDataset(run.data, episodes=run.episodes).frames / _MAX_FRAMES)
        return LeRobotDataset(run.data, every, run.episodes)
    if run.episodes is not None or horizon > HORIZON:
        raise OptionError(f"--episodes, and a horizon above {HORIZON}, need a dataset: give --data")
    require_extra("sim", "training without --data", "metaworld")
    from foretell.sim.experts import Experts

    return Experts(EXPERT_EPISODES)
