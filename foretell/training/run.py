"""One run of a recipe: its options, and the steps that every recipe takes with them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foretell.api.errors import OptionError
from foretell.api.options import ModelOptions, Precision
from foretell.kernels import Backend, select_backend
from foretell.models.hub_cache import cache_folder
from foretell.models.weights import Weights
from foretell.training.data import Tensors, digest
from foretell.training.loop import Hyperparameters

Result = dict[str, Any]
"""What a recipe measured on held-out data. It is printed, and stored with the weights."""


@dataclass(frozen=True, kw_only=True)
class Run:
    data: Path | None
    """A folder of inputs. Some recipes can make their own."""
    output: Path
    model: ModelOptions = field(default_factory=ModelOptions)
    work: Path = field(default_factory=lambda: cache_folder() / "training")
    """For cached features and the state from which an interrupted run resumes."""
    epochs: int | None = None
    """None is the recipe's own number."""
    seed: int = 0
    credit: str = ""
    """Whose data it is, to be stored with the weights."""

    def __post_init__(self) -> None:
        if self.data is not None and not self.data.is_dir():
            raise OptionError(f"{self.data} is not a folder")
        if self.output.is_dir():
            raise OptionError(f"the output must be a file, and {self.output} is a folder")
        if self.epochs is not None and self.epochs < 1:
            raise OptionError(f"epochs must be at least 1, not {self.epochs}")
        if not 0 <= self.seed < 2**31:
            raise OptionError(f"seed must be between 0 and {2**31 - 1}, not {self.seed}")

    @property
    def folder(self) -> Path:
        if self.data is None:
            raise OptionError("this recipe needs a folder: give --data")
        return self.data

    def backend(self, precision: Precision | None = None) -> Backend:
        """Select the back end, and prepare this thread to run it."""
        backend = select_backend(self.model.device, precision or self.model.precision, self.model.threads)
        backend.claim_threads()
        return backend

    def batches(self, indices: Sequence[int], hparams: Hyperparameters) -> list[list[int]]:
        """The examples of each step, shuffled anew for each epoch."""
        rng, size = random.Random(self.seed), hparams.batch_size
        order = [i for _ in range(self.epochs or hparams.epochs) for i in rng.sample(indices, len(indices))]
        return [order[start : start + size] for start in range(0, len(order), size)]

    def state_path(self, kind: str, *inputs: object) -> Path:
        """The file from which this run resumes. `inputs` are whatever else its result depends on."""
        return self.work / f"{kind}-run-{digest(repr((self.epochs, self.seed, inputs)))[:16]}.safetensors"

    def save(
        self, kind: str, fingerprint: str, settings: dict[str, Any], tensors: Tensors, **about: Any
    ) -> None:
        Weights(kind, fingerprint, settings, {**about, "data": self.credit}, tensors).save(self.output)
