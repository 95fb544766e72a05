"""Files of trained weights: safetensors, with matrices in int8 and the facts that say what they fit.

Format 1. The header's `foretell` entry is JSON with `format`, `kind`, `fingerprint`, `settings` and `about`.
A tensor of two or more dimensions is int8, and `NAME.scale` holds a scale for each of its rows.
"""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.media.output import write_atomically
from foretell.models.checkpoint import Checkpoint

FORMAT = 1
SHIPPED_FOLDER = Path(__file__).parents[1] / "weights"

_SCALE = ".scale"
_SAMPLED_TENSORS, _SAMPLED_VALUES = 8, 4096


def cache_folder() -> Path:
    """Foretell's folder in the user's cache, for anything that can be computed again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "foretell")


@dataclass(frozen=True)
class Weights:
    kind: str
    """The name of the recipe."""
    fingerprint: str
    """Of the checkpoint that they were trained for."""
    settings: dict[str, Any]
    """What the code needs besides the tensors."""
    about: dict[str, Any]
    """For people: the model's name, the data and the measured result."""
    tensors: dict[str, Tensor]

    def save(self, path: Path) -> None:
        stored = {}
        for name, tensor in self.tensors.items():
            tensor = tensor.detach().cpu().contiguous()
            if tensor.is_floating_point() and tensor.dim() > 1:
                rows = tensor.float().flatten(1)
                stored[name + _SCALE] = scale = rows.abs().amax(1).clamp_min(1e-20) / 127
                tensor = (rows / scale[:, None]).round().to(torch.int8).view(tensor.shape)
            stored[name] = tensor
        facts = {key: getattr(self, key) for key in ("kind", "fingerprint", "settings", "about")}
        write_atomically(path, save(stored, {"foretell": json.dumps({"format": FORMAT, **facts})}))

    @classmethod
    def load(cls, path: Path, kind: str) -> "Weights":
        try:
            with safe_open(path, framework="pt") as file:
                facts = json.loads((file.metadata() or {})["foretell"])
                stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if facts["format"] != FORMAT:
                raise ModelError(f"{path} is in format {facts['format']}, which needs a later Foretell")
            if facts["kind"] != kind:
                raise ModelError(f"{path} is from `foretell train {facts['kind']}`, not `{kind}`")
            tensors = {name: tensor for name, tensor in stored.items() if tensor.dtype is not torch.int8}
            for name in stored.keys() - tensors.keys():
                rows = stored[name].flatten(1) * tensors.pop(name + _SCALE)[:, None]
                tensors[name] = rows.view(stored[name].shape)
            return cls(kind, facts["fingerprint"], facts["settings"], facts["about"], tensors)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error}") from error
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ModelError(f"{path} is not a whole file from `foretell train`: {error}") from error


def fingerprint(checkpoint: Checkpoint) -> str:
    """A hash of values from across the weights. Neither the model's name nor its sharding changes it."""
    names, digest = sorted(checkpoint.names()), hashlib.sha256()
    matrices = [name for name in names if name.endswith(("q_proj.weight", "v_proj.weight"))] or names
    for index in range(_SAMPLED_TENSORS):
        name = matrices[index * (len(matrices) - 1) // (_SAMPLED_TENSORS - 1)]
        digest.update(checkpoint[name].flatten()[:_SAMPLED_VALUES].half().numpy().tobytes())
    return digest.hexdigest()[:16]


def fitting_weights(checkpoint: Checkpoint, kind: str, shipped: Path, own: str | None) -> Weights | None:
    """The user's file, which must fit the checkpoint, or else the package's, if it does."""
    weights = Weights.load(shipped if own is None else Path(own).expanduser(), kind)
    if weights.fingerprint == fingerprint(checkpoint):
        return weights
    if own is not None:
        model = weights.about.get("model", "another model")
        raise ModelError(f"{own} was trained for {model}, and {checkpoint.name} has other weights")
    return None
