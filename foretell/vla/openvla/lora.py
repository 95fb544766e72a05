"""A PEFT folder's LoRA adapter, merged into each tensor of its base as that is read."""

import math
import re
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.models.checkpoint import Checkpoint, InMemoryCheckpoint
from foretell.models.repository import Repository
from foretell.vla.openvla.checks import ADAPTER_CONFIG

_WEIGHTS = "adapter_model.safetensors"
_FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
)
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base's weights too


class Adapter:
    def __init__(self, repository: Repository) -> None:
        self._name, self._config = name, config = repository.name, repository.json(ADAPTER_CONFIG)
        refused = [option for option in _UNSUPPORTED if config.get(option)]
        refused += ["peft_type"] * (config.get("peft_type") != "LORA")
        refused += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_INITS)
        if refused:
            raise ModelError(
                f"the adapter {name} has {refused[0]} {config.get(refused[0])!r}, and only plain LoRA is "
                "merged here; merge it with PEFT and load the result"
            )
        base = config.get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise ModelError(f"{ADAPTER_CONFIG} of {name} has no base_model_name_or_path")
        self.base = base
        if _WEIGHTS not in repository.files and "adapter_model.bin" in repository.files:
            raise ModelError(f"{name} has adapter_model.bin, a pickle, which is never loaded; use {_WEIGHTS}")
        try:
            tensors = load_file(repository.path(_WEIGHTS))
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read {_WEIGHTS} of {name}: {error}") from error
        if not tensors:
            raise ModelError(f"{_WEIGHTS} of {name} holds no tensors")
        self._tensors = {
            key.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
            for key, tensor in tensors.items()
        }

    def merge(self, base: Checkpoint) -> Checkpoint:
        """Every tensor of the adapter is a factor of a linear layer, or replaces one of the base's whole."""
        updates: dict[str, tuple[Tensor, Tensor, float]] = {}
        for key, tensor in self._tensors.items():
            if (factor := _FACTOR.fullmatch(key)) and f"{factor[1]}.weight" in base:
                updates[f"{factor[1]}.weight"] = self._factors(factor[1], base[f"{factor[1]}.weight"].shape)
            elif key not in base or base[key].shape != tensor.shape:
                raise ModelError(f"{key} of the adapter {self._name} matches no tensor of {base.name}")

        def load(key: str) -> Tensor:
            tensor = self._tensors[key] if key in self._tensors else base[key]
            if key not in updates:
                return tensor
            # Left in fp32: rounding back to bf16 would lose much of a small update.
            down, up, scale = updates[key]
            return tensor.to(torch.float32, copy=True).addmm_(up.float(), down.float(), alpha=scale)

        return InMemoryCheckpoint(self._name, base.config, base.names(), load)

    def _factors(self, module: str, shape: torch.Size) -> tuple[Tensor, Tensor, float]:
        """lora_A [rank, in], lora_B [out, rank], and the scale of their product."""
        where = f"{module} of the adapter {self._name}"
        down, up = (self._tensors.get(f"{module}.lora_{factor}.weight") for factor in "AB")
        if down is None or up is None:
            raise ModelError(f"{where} has only one of lora_A and lora_B")
        if len(shape) != 2:
            raise ModelError(f"{where} is not a linear layer")
        rank = self._setting(module, "r", "rank_pattern")
        if (down.shape, up.shape) != ((rank, shape[1]), (shape[0], rank)):
            raise ModelError(
                f"{where} has factors of {list(up.shape)} and {list(down.shape)}, "
                f"for a weight of {list(shape)} and a rank of {rank}"
            )
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        return down, up, alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _setting(self, module: str, option: str, patterns: str) -> float:
        """The first pattern that matches the end of the module's name, or else the general option."""
        by_pattern: dict[str, Any] = self._config.get(patterns) or {}
        try:
            own = [value for key, value in by_pattern.items() if re.fullmatch(rf"(.*\.)?({key})", module)]
        except (re.error, AttributeError) as error:
            raise ModelError(f"cannot read {patterns} of the adapter {self._name}: {error}") from error
        value = own[0] if own else self._config.get(option)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ModelError(f"the adapter {self._name} has {option} {value!r} for {module}")
        return value
