"""A VLA-0-Smol checkpoint with random weights, in the files that LeRobot saves."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.tiny_vlm import write_tiny_vlm

# The least, the greatest, the mean and the deviation. The last value of an action is always -1 or 1.
STATE = [[0.0, -2.0, 10.0], [1.0, 2.0, 30.0], [0.5, 1.0, 20.0], [0.2, 0.5, 5.0]]
ACTION = [[-1.0, -0.5, -1.0], [1.0, 1.5, 1.0], [0.0, 0.0, 0.0], [0.3, 0.3, 1.0]]


def write_tiny_vla0(folder, state=STATE, action=ACTION, **changes):
    """Returns the policy's folder. Its SmolVLM is beside it, in `base`."""
    base, policy = folder / "base", folder / "policy"
    policy.mkdir(parents=True)
    base.mkdir()
    write_tiny_vlm(base)
    tensors = load_file(base / "model.safetensors")
    head = tensors["lm_head.weight"]
    tensors["lm_head.weight"] = 0.2 * torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    save_file({f"model.vlm.{key}": value for key, value in tensors.items()}, policy / "model.safetensors")
    (base / "model.safetensors").unlink()

    cameras = {f"observation.images.{n}": {"type": "VISUAL", "shape": [3, 48, 64]} for n in ("top", "hand")}
    config = {
        "type": "vla0_smol",
        "vlm_checkpoint": str(base),
        "input_features": cameras | {"observation.state": {"type": "STATE", "shape": [3]}},
        "output_features": {"action": {"type": "ACTION", "shape": [3]}},
        "normalization_mapping": {"VISUAL": "IDENTITY", "STATE": "MIN_MAX", "ACTION": "MIN_MAX"},
        "chunk_size": 4,
        "n_state_bins": 512,
        "crop_shape": [43, 57],
        "use_state": True,
        "relative_actions": False,
    }
    (policy / "config.json").write_text(json.dumps(config | changes))
    statistics = {
        f"{feature}.{name}": torch.from_numpy(np.array(row, np.float32))
        for feature, rows in (("observation.state", state), ("action", action))
        for name, row in zip(("min", "max", "mean", "std"), rows, strict=True)
    }
    for pipeline, step in (("preprocessor", "normalizer"), ("postprocessor", "unnormalizer")):
        file = f"policy_{pipeline}_step_1_{step}_processor.safetensors"
        save_file(statistics, policy / file)
        steps = [
            {"registry_name": "device_processor"},
            {"registry_name": f"{step}_processor", "state_file": file},
        ]
        (policy / f"policy_{pipeline}.json").write_text(json.dumps({"steps": steps}))
    return str(policy)
