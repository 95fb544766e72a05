"""A robot's demonstrations as tensors, cached on disk. Each row is one time step of an episode."""

import json
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foretell.api.control import MAX_CAMERAS
from foretell.api.errors import InputError, OptionError
from foretell.api.extras import require_extra
from foretell.media.demonstrations import Demonstrations
from foretell.training.data import Tensors, cached, digest, progress
from foretell.training.run import Run
from foretell.vla.policy import BINS
from foretell.vla.small import HORIZON, PolicyConfig, normalize_instruction, resize_images

EXPERT_EPISODES = 200  # for each task

_MAX_FRAMES = 50_000  # a longer dataset is subsampled at even steps
_OUTLIERS = 0.001  # the share of an action dimension's values that lies beyond each end of its bins
_HOLD_OUT_EVERY = 40  # episodes


class Batch(NamedTuple):
    pixels: Tensor
    words: Tensor
    states: Tensor
    tokens: Tensor
    """[rows, horizon * action size]: the demonstrated action chunk."""
    initial_guess: Tensor
    """Like `tokens`: the previous row's chunk, shifted to this step. Jacobi iteration starts from it."""

    def select(self, rows: Tensor | list[int], device: torch.device) -> "Batch":
        return Batch(*(column[rows].to(device) for column in self))


class Dataset:
    def __init__(self, run: Run) -> None:
        source = _open_demonstrations(run)
        self.identity, self._grippers = source.identity, source.grippers
        path = run.work / f"moments-1-{digest(self.identity)[:16]}.safetensors"
        self._columns = cached(path, lambda: _read_columns(source))
        self._cameras, self._instructions = json.loads(self._columns["names"].numpy().tobytes())
        episodes = torch.unique(self._columns["episodes"], return_inverse=True)[1]
        if episodes.max() < 1:
            raise OptionError(f"{run.data} has under two episodes")
        held_out = episodes % _HOLD_OUT_EVERY == 1
        self.val_rows, self.train_rows = (mask.nonzero().flatten().tolist() for mask in (held_out, ~held_out))

    def policy_config(self) -> PolicyConfig:
        """The configuration of a new policy for this data, with the statistics that normalize it."""
        states, actions = self._columns["states"].numpy(), self._columns["actions"].flatten(0, 1).numpy()
        std = states.std(0)
        low, high = np.quantile(actions, [_OUTLIERS, 1 - _OUTLIERS], axis=0).tolist()
        return PolicyConfig(
            cameras=self._cameras,
            instructions=sorted(set(self._instructions)),
            state_mean=states.mean(0).tolist(),
            state_deviation=np.where(std > 1e-6, std, 1).tolist(),
            low=low,
            high=high,
            grippers=list(self._grippers),
        )

    def encode(self, config: PolicyConfig) -> Batch:
        """All rows, tokenized and normalized for a policy."""
        columns, actions = self._columns, self._columns["actions"]
        found = self._cameras, columns["states"].shape[1], actions.shape[2]
        if found != (expected := (list(config.cameras), len(config.state_mean), len(config.low))):
            raise OptionError(
                "the data has the cameras {}, {} values of state and {} of action; ".format(*found)
                + "the policy has {}, {} and {}".format(*expected)
            )
        tokens = torch.from_numpy(config.space.encode(actions.flatten(0, 1).numpy())).view(actions.shape)
        elapsed = columns["steps"] - columns["steps"].roll(1)
        shifted = (elapsed[:, None] + torch.arange(HORIZON)).clamp(0, HORIZON - 1)
        guess = tokens.roll(1, 0).take_along_dim(shifted[..., None], 1)
        guess[columns["episodes"] != columns["episodes"].roll(1)] = BINS // 2  # an episode's first step
        words = torch.tensor([config.tokenize(text) for text in self._instructions])[columns["instructions"]]
        states = torch.from_numpy(config.standardize(columns["states"].numpy())).float()
        return Batch(columns["pixels"], words, states, tokens.flatten(1), guess.flatten(1))


def _open_demonstrations(run: Run) -> Demonstrations:
    if run.data is None:
        require_extra("sim", "training without --data", "metaworld")
        from foretell.sim.experts import Experts

        return Experts(EXPERT_EPISODES)
    from foretell.media.lerobot import LeRobotDataset

    return LeRobotDataset(run.data, every=max(math.ceil(LeRobotDataset(run.data).frames / _MAX_FRAMES), 1))


def _read_columns(source: Demonstrations) -> Tensors:
    columns, instructions, cameras = defaultdict[str, list[object]](list), dict[str, int](), list[str]()
    for frame in progress(source.moments(), "Read %d frames"):
        cameras = cameras or list(frame.images)
        if not 1 <= len(cameras) <= MAX_CAMERAS:
            raise InputError(f"a policy needs 1 to {MAX_CAMERAS} cameras, and the data has {len(cameras)}")
        instruction = normalize_instruction(frame.instruction)
        chunk = np.arange(HORIZON).clip(0, len(frame.actions) - 1)  # an episode's last action fills it up
        columns["pixels"].append(resize_images([frame.images[camera] for camera in cameras]))
        columns["instructions"].append(instructions.setdefault(instruction, len(instructions)))
        columns["states"].append(frame.state.astype(np.float64))
        columns["actions"].append(frame.actions[chunk].astype(np.float64))
        columns["episodes"].append(frame.episode)
        columns["steps"].append(frame.step)
    if not columns:
        raise InputError("the data has no frames")
    names = np.frombuffer(json.dumps([cameras, list(instructions)]).encode(), np.uint8)
    return {name: torch.from_numpy(np.array(rows)) for name, rows in {**columns, "names": names}.items()}
