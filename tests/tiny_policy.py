"""A random policy for the simulator's robot, and observations for it."""

from dataclasses import asdict

import numpy as np
import torch

from foretell import Observation
from foretell.models.weights import Weights
from foretell.sim.tasks import CAMERA, TASKS
from foretell.vla.small import KIND, PolicyConfig, PolicyNetwork

SHAPE = PolicyConfig(
    [CAMERA], list(TASKS.values()), [0.0] * 4, [1.0] * 4, [-1.0] * 4, [1.0] * 4, [3], width=64, layers=2
)


def write_tiny_policy(path, shape=SHAPE):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = PolicyNetwork(shape)
    for block in network.blocks:  # so that the prompt weighs as much as the last token
        block.qkv.weight.data *= 3
        block.out.weight.data *= 3
    Weights(KIND, "", asdict(shape), {}, network.state_dict()).save(path)
    return str(path)


def observation(seed=0, **changes):
    generator = np.random.default_rng(seed)
    pixels = generator.integers(0, 256, (6, 6, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
    fields = {"images": {CAMERA: pixels}, "instruction": "open the drawer", "state": generator.normal(size=4)}
    return Observation(**fields | changes)
