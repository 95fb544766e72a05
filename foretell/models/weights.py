"""Our own weight files: safetensors with int8 matrices, and metadata that says which checkpoint they fit.

Format 1. The header's `foretell` entry is JSON with `format`, `kind`, `fingerprint`, `settings` and `about`.
A tensor of two or more dimensions is int8, and `NAME.scale` holds a scale for each of its rows.
"""

import hashlib
import json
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


@dataclass(frozen=True)
class Weights:
    kind: str
    """The name of the recipe."""
    fingerprint: str
    """Identifies the checkpoint that they were trained for."""
    settings: dict[str, Any]
    """What the code needs besides the tensors."""
    about: dict[str, Any]
    """For people: the model's name, the data and the measured result."""
    tensors: dict[str, Tensor]

    def save(self, path: Path) -> None:
        stored = {name: tensor.detach().cpu() for name, tensor in self.tensors.items()}
        for name, tensor in list(stored.items()):
            if tensor.is_floating_point() and tensor.dim() > 1:
                rows, scales = quantize_rows(tensor.float().flatten(1))
                stored[name], stored[name + _SCALE] = rows.reshape(tensor.shape), scales[:, 0]
        header = {key: getattr(self, key) for key in ("kind", "fingerprint", "settings", "about")}
        save_tensors(path, stored, {"foretell": json.dumps({"format": FORMAT, **header})})

    @classmethod
    def load(cls, path: Path, kind: str) -> "Weights":
        try:
            with safe_open(path, framework="pt") as file:
                header = json.loads((file.metadata() or {})["foretell"])
                stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if header["format"] != FORMAT:
                raise ModelError(f"{path} is in format {header['format']}, which needs a later Foretell")
            if header["kind"] != kind:
                raise ModelError(f"{path} is from `foretell train {header['kind']}`, not `{kind}`")
            tensors = {name: tensor for name, tensor in stored.items() if tensor.dtype is not torch.int8}
            for name in stored.keys() - tensors.keys():
                rows = stored[name].flatten(1) * tensors.pop(name + _SCALE)[:, None]
                tensors[name] = rows.view(stored[name].shape)
            return cls(kind, header["fingerprint"], header["settings"], header["about"], tensors)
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
    """Load the user's `own` file, which must fit the checkpoint, or else the shipped file if that fits."""
    weights = Weights.load(shipped if own is None else Path(own).expanduser(), kind)
    if weights.fingerprint == fingerprint(checkpoint):
        return weights
    if own is not None:
        model = weights.about.get("model", "another model")
        raise ModelError(f"{own} was trained for {model}, and {checkpoint.name} has other weights")
    return None


def quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """int8 [rows, width], and the fp32 scales [rows, 1] that restore it."""
    scales = matrix.abs().amax(1, keepdim=True).float().clamp_min(1e-20) / 127
    return (matrix / scales).round().to(torch.int8), scales


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    write_atomically(path, save({name: x.cpu().contiguous() for name, x in tensors.items()}, metadata))
