"""Demonstrations as tensors, cached on disk."""

import hashlib
import json
import logging
import math
import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foretell.api.control import MAX_CAMERAS
from foretell.api.errors import InputError, OptionError
from foretell.api.extras import require_sim_extra
from foretell.media.demonstrations import Demonstrations
from foretell.training.cache import Example, FeatureCache
from foretell.training.run import Run
from foretell.vla.policy import BINS
from foretell.vla.small import HORIZON, PolicyConfig, normalize_instruction, resize_images

logger = logging.getLogger(__name__)

EXPERT_EPISODES = 200
"""For each task."""

_MOST_MOMENTS = 50_000  # of a longer dataset, frames are taken at even steps
_TAIL = 0.001  # of a dimension's values, the share that lies beyond each end of its bins
_HELD_OUT = 40  # one episode in so many
_REPORT_SECONDS = 30.0


class Batch(NamedTuple):
    pixels: Tensor
    words: Tensor
    states: Tensor
    tokens: Tensor
    """[moments, horizon * size]"""
    starts: Tensor
    """Likewise: the first guess that the moment before would have left."""

    def take(self, rows: Tensor | list[int], device: torch.device) -> "Batch":
        return Batch(*(part[rows].to(device) for part in self))


class Examples:
    def __init__(self, run: Run) -> None:
        source = _source(run)
        self.identity, self._grippers = source.identity, source.grippers
        path = run.work / f"moments-1-{hashlib.sha256(self.identity.encode()).hexdigest()[:16]}.safetensors"
        if not path.exists():
            FeatureCache.write(path, _collect(source))
        self._tensors = FeatureCache.read(path)
        self._cameras, self._instructions = json.loads(self._tensors["names"].numpy().tobytes())
        episodes = torch.unique(self._tensors["episodes"], return_inverse=True)[1]
        if episodes.max() < 1:
            raise OptionError(f"{run.data} has under two episodes")
        held_out = episodes % _HELD_OUT == 1
        self.held_out, self.trained = (rows.nonzero().flatten().tolist() for rows in (held_out, ~held_out))

    def shape(self) -> PolicyConfig:
        """Of a policy that suits them."""
        states, actions = self._tensors["states"].numpy(), self._tensors["actions"].flatten(0, 1).numpy()
        deviation = states.std(0)
        low, high = np.quantile(actions, [_TAIL, 1 - _TAIL], axis=0).tolist()
        return PolicyConfig(
            cameras=self._cameras,
            instructions=sorted(set(self._instructions)),
            state_mean=states.mean(0).tolist(),
            state_deviation=np.where(deviation > 1e-6, deviation, 1).tolist(),
            low=low,
            high=high,
            grippers=list(self._grippers),
        )

    def encode(self, shape: PolicyConfig) -> Batch:
        tensors, own = self._tensors, self.shape()
        facts = [(list(s.cameras), len(s.state_mean), len(s.low)) for s in (own, shape)]
        if facts[0] != facts[1]:
            raise OptionError(
                "the data has the cameras {}, {} values of state and {} of action; ".format(*facts[0])
                + "the policy has {}, {} and {}".format(*facts[1])
            )
        tokens = torch.from_numpy(shape.space.encode(tensors["actions"].flatten(0, 1).numpy()))
        tokens = tokens.view(tensors["actions"].shape)
        passed = tensors["steps"] - tensors["steps"].roll(1)
        later = (passed[:, None] + torch.arange(HORIZON)).clamp(0, HORIZON - 1)
        starts = tokens.roll(1, 0).take_along_dim(later[..., None], 1)
        starts[tensors["episodes"] != tensors["episodes"].roll(1)] = BINS // 2
        words = torch.tensor([shape.tokenize(text) for text in self._instructions])[tensors["instructions"]]
        states = torch.from_numpy(shape.standardize(tensors["states"].numpy())).float()
        return Batch(tensors["pixels"], words, states, tokens.flatten(1), starts.flatten(1))


def _source(run: Run) -> Demonstrations:
    if run.data is None:
        require_sim_extra("training without --data")
        from foretell.sim.experts import Experts

        return Experts(EXPERT_EPISODES)
    from foretell.media.lerobot import LeRobotDataset

    return LeRobotDataset(run.data, every=max(math.ceil(LeRobotDataset(run.data).frames / _MOST_MOMENTS), 1))


def _collect(source: Demonstrations) -> Example:
    columns, instructions, cameras = defaultdict(list), dict[str, int](), list[str]()
    reported = time.monotonic()
    for count, moment in enumerate(source.moments()):
        cameras = cameras or list(moment.images)
        if not 1 <= len(cameras) <= MAX_CAMERAS:
            raise InputError(f"a policy needs 1 to {MAX_CAMERAS} cameras, and the data has {len(cameras)}")
        row = {
            "pixels": resize_images([moment.images[camera] for camera in cameras]),
            "instructions": instructions.setdefault(
                normalize_instruction(moment.instruction), len(instructions)
            ),
            "states": moment.state.astype(np.float64),
            # At an episode's end, the last action fills the chunk.
            "actions": moment.actions[np.arange(HORIZON).clip(0, len(moment.actions) - 1)].astype(np.float64),
            "episodes": moment.episode,
            "steps": moment.step,
        }
        for name, value in row.items():
            columns[name].append(value)
        if time.monotonic() - reported > _REPORT_SECONDS:
            logger.info("Read %d moments", count)
            reported = time.monotonic()
    if not columns:
        raise InputError("the data has no frames")
    names = np.frombuffer(json.dumps([cameras, list(instructions)]).encode(), np.uint8)
    return {name: torch.from_numpy(np.array(rows)) for name, rows in {**columns, "names": names}.items()}
