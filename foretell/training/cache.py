"""What a frozen model made of each input, kept on disk so that it is computed once."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from foretell.api.errors import InputError
from foretell.media.output import write_atomically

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

    @classmethod
    def write_all(cls, path: Path, examples: Iterable[Example]) -> None:
        """Several examples of one input."""
        cls.write(
            path, {f"{i}.{name}": t for i, example in enumerate(examples) for name, t in example.items()}
        )

    @classmethod
    def read_all(cls, path: Path) -> list[Example]:
        examples: dict[int, Example] = {}
        for key, tensor in cls.read(path).items():
            number, _, name = key.partition(".")
            examples.setdefault(int(number), {})[name] = tensor
        return [examples[number] for number in sorted(examples)]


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
