"""What a frozen model made of each input, kept on disk so that it is computed once."""

import hashlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from foretell.api.errors import InputError
from foretell.training.files import write_atomically

Example = dict[str, Tensor]


class FeatureCache:
    """One file for each input, named by its content. Runs that share a folder share their work."""

    def __init__(self, folder: Path) -> None:
        """The folder's name must say what made the features: recipe, version and model."""
        self._folder = folder

    def path(self, source: Path) -> Path:
        return self._folder / f"{digest(source)}.safetensors"

    @staticmethod
    def write(path: Path, example: Example) -> None:
        write_atomically(path, save({name: tensor.cpu().contiguous() for name, tensor in example.items()}))

    @staticmethod
    def read(path: Path) -> Example:
        return load_file(path)


def digest(source: Path) -> str:
    try:
        with source.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from error


def pack(features: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, width] as int8, and a scale for each row."""
    scale = features.abs().amax(1, keepdim=True).float().clamp_min(1e-20) / 127
    return (features / scale).round().to(torch.int8), scale
