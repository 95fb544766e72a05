"""One run of a recipe: its options, and the steps that every recipe takes with them."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from foretell.api.errors import OptionError
from foretell.api.options import ModelOptions, Precision
from foretell.kernels import Backend, select_backend
from foretell.media.output import OutputFile
from foretell.models.hub_cache import cache_folder
from foretell.models.weights import Weights
from foretell.training.data import Tensors, digest
from foretell.training.loop import Hyperparameters

logger = logging.getLogger(__name__)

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
    init: str | None = None
    """For `eagle`: a file to go on training. None is the shipped drafter, if that fits the model."""
    minutes: float | None = None
    """The longest that a robot's recipe may train. Only those recipes read this and the following."""
    episodes: str | None = None
    horizon: int | None = None
    actions: Literal["auto", "absolute", "relative", "unmeasured"] = "auto"
    layers: int | None = None
    image_size: int | None = None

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
        inputs += (self.minutes,) if self.minutes else ()
        return self.work / f"{kind}-run-{digest(repr((self.epochs, self.seed, inputs)))[:16]}.safetensors"

    def save(
        self, kind: str, fingerprint: str, settings: dict[str, Any], tensors: Tensors, **about: Any
    ) -> None:
        Weights(kind, fingerprint, settings, {**about, "data": self.credit}, tensors).save(self.output)
        if (unfinished := vars(self).pop("_unfinished", None)) is not None:
            unfinished.discard()

    def save_best(
        self, kind: str, fingerprint: str, settings: dict[str, Any], tensors: Tensors, **about: Any
    ) -> None:
        """Save the best weights so far. Only `save` replaces an output that was there before the run."""
        if (path := self._unfinished.partial or self.output).is_file() or not path.exists():  # not a pipe
            Weights(kind, fingerprint, settings, {**about, "data": self.credit}, tensors).save(path)
            logger.info("The best weights so far are in %s", path)

    @cached_property
    def _unfinished(self) -> OutputFile:
        self.output.parent.mkdir(parents=True, exist_ok=True)
        file = OutputFile(self.output, [self.output.suffix.lower()])
        file.begin()
        return file
