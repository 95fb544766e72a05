"""What every recipe is given."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from foretell.api.errors import OptionError
from foretell.api.options import ModelOptions
from foretell.training.files import default_work_folder


@dataclass(frozen=True, kw_only=True)
class Run:
    data: Path | None
    """A folder of inputs. A recipe for robots can make its own."""
    output: Path
    model: ModelOptions = field(default_factory=ModelOptions)
    work: Path = field(default_factory=default_work_folder)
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

    def state(self, kind: str, *facts: object) -> Path:
        """The file from which this run resumes. `facts` are whatever else its result depends on."""
        digest = hashlib.sha256(repr((self.epochs, self.seed, facts)).encode()).hexdigest()[:16]
        return self.work / f"{kind}-run-{digest}.safetensors"
