"""A VLA-0-Smol checkpoint as LeRobot saves it: its settings, its statistics and its fine-tuned SmolVLM."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.models.checkpoint import Checkpoint, InMemoryCheckpoint
from foretell.models.repository import Repository
from foretell.vla.profile import Statistics

EMBEDDINGS, LM_HEAD = "model.text_model.embed_tokens.weight", "lm_head.weight"

_TYPES = ("vla0", "vla0_smol")
_STATE, _VLM = "observation.state", "model.vlm."
_POSITIONS = "model.vision_model.embeddings.position_embedding.weight"
_NORMALIZATION = {"VISUAL": "IDENTITY", "STATE": "MIN_MAX", "ACTION": "MIN_MAX"}
# A checkpoint's own EAGLE head shares these two, and a shared tensor is saved under only one of its names.
_SHARED = {EMBEDDINGS: "model.eagle_model.embed_tokens.weight", LM_HEAD: "model.eagle_model.lm_head.weight"}


def is_vla0(repository: Repository) -> bool:
    return "config.json" in repository.files and repository.json("config.json").get("type") in _TYPES


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    base: str
    """The SmolVLM that it was trained from, which has its sizes and its tokenizer."""
    cameras: dict[str, tuple[int, int]]
    """The (width, height) of each one's pictures in training, in the prompt's order."""
    crop: tuple[int, int] | None
    """(width, height)"""
    horizon: int
    bins: int
    use_state: bool
    """Whether the prompt has the state."""
    relative: bool
    """Whether the numbers count from the normalised state."""
    state: Statistics
    action: Statistics

    @classmethod
    def read(cls, repository: Repository) -> "Settings":
        name, config = repository.name, repository.json("config.json")
        try:
            settings = cls(
                base=config["vlm_checkpoint"],
                cameras={
                    key.removeprefix("observation.").removeprefix("images."): _size(key, feature["shape"])
                    for key, feature in config["input_features"].items()
                    if feature["type"] == "VISUAL"
                },
                crop=(crop[1], crop[0]) if (crop := config["crop_shape"]) else None,
                horizon=config["chunk_size"],
                bins=config["n_state_bins"],  # Its training bins the actions by this too.
                use_state=config["use_state"],
                relative=config["relative_actions"],
                state=_statistics(repository, "policy_preprocessor.json", _STATE),
                action=_statistics(repository, "policy_postprocessor.json", "action"),
            )
            if (mapping := config["normalization_mapping"]) | _NORMALIZATION != mapping:
                raise ValueError(f"its normalization_mapping is {mapping}, and must be {_NORMALIZATION}")
            if config.get("do_image_splitting"):
                raise ValueError("do_image_splitting is not supported")
            settings._check()
        except KeyError as error:
            raise ModelError(f"the VLA-0 checkpoint {name} lacks {error}") from error
        except (TypeError, ValueError, IndexError, SafetensorError) as error:
            raise ModelError(f"cannot use the VLA-0 checkpoint {name}: {error}") from error
        return settings

    def _check(self) -> None:
        if not self.cameras or self.horizon < 1 or self.bins < 2:
            raise ValueError("it needs a camera, a chunk_size from 1 and n_state_bins from 2")
        if self.crop and any(np.greater(self.crop, size).any() for size in self.cameras.values()):
            raise ValueError("its crop_shape is larger than its pictures")
        if self.relative and len(self.state.low) != len(self.action.low):
            raise ValueError("relative_actions needs a state of the action's size")


def _size(key: str, shape: list[int]) -> tuple[int, int]:
    if len(shape) != 3 or shape[0] != 3:
        raise ValueError(f"{key} has the shape {shape}, and must have [3, height, width]")
    return shape[2], shape[1]


def _statistics(repository: Repository, pipeline: str, feature: str) -> Statistics:
    steps = repository.json(pipeline)["steps"]
    files = [step["state_file"] for step in steps if "normalizer" in step.get("registry_name", "")]
    if len(files) != 1:
        raise ValueError(f"{pipeline} must have one normalizer, and has {len(files)}")
    tensors = load_file(repository.path(files[0]))
    values = np.array([tensors[f"{feature}.{name}"].ravel() for name in ("min", "max", "mean", "std")], float)
    if not (np.isfinite(values).all() and (values[0] <= values[1]).all()):
        raise ValueError(f"the statistics of {feature} are not a finite range")
    return Statistics(*values)


class FineTuned(InMemoryCheckpoint):
    """The policy's tensors under SmolVLM's names, with the base's small files. No base weights are read."""

    def __init__(self, name: str, base: str) -> None:
        own = Checkpoint(name, vocabulary=False)
        try:
            self._files = Repository(base)
            config, self.folder = self.json("config.json"), self._files.path("tokenizer.json").parent
        except ModelError as error:
            raise ModelError(f"vlm_checkpoint of {name}: {error}") from error
        keys = {key: shared for key, shared in _SHARED.items() if shared in own}
        keys |= {key.removeprefix(_VLM): key for key in own.names() if key.startswith(_VLM)}
        shifted = own.config.get("precision", "float32") == "float32"

        def load(key: str) -> Tensor:
            return _shift(own[keys[key]]) if shifted and key == _POSITIONS else own[keys[key]]

        super().__init__(name, config | {"shifted": shifted}, keys, load, own)

    def json(self, file: str) -> dict[str, Any]:
        return self._files.json(file)


def _shift(positions: Tensor) -> Tensor:
    """The tower's position embeddings [patches, width], as the policy read them in training.

    VLA-0-Smol pins transformers 4.57.1. In fp32, that version rounds each patch's row and column down to the
    one before, so both count 0, 0, 1, 2 and so on.
    """
    side = math.isqrt(len(positions))
    before = (torch.arange(side) - 1).clamp(min=0)
    return positions[(side * before[:, None] + before).flatten()]
