"""`foretell train`."""

import importlib
import logging
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Literal

from foretell.api import interrupt
from foretell.api.control import MAX_HORIZON
from foretell.api.errors import OptionError
from foretell.api.extras import require_server_extra
from foretell.api.options import ModelOptions
from foretell.api.schema import REQUIRED, Option, option
from foretell.cli import files, terminal
from foretell.cli.command import Command, flags_of
from foretell.cli.output import json_line, write
from foretell.media.demonstrations import EPISODES_PATTERN
from foretell.media.output import check_writable

# Each recipe's module in `foretell.training`, and what it trains.
RECIPES = {
    "hybrid": ("asr.hybrid", "a drafter for Whisper"),
    "label-context": ("asr.label_context", "a head for a CTC model"),
    "eagle": ("vlm.eagle", "a drafter for a vision-language model"),
    "policy": ("vla.policy", "a robot's policy"),
    "ceed": ("vla.ceed", "a policy distilled for early exit"),
    "voice": ("tts.voice", "the demonstration voice"),
    "speech-drafter": ("tts.drafter", "a drafter and its groups for a speech generator"),
}
# The options that only some recipes have.
_ONLY_FOR = {
    "lail": ("label-context",),
    "init": ("eagle",),
    "minutes": ("policy", "ceed"),
    "episodes": ("policy", "ceed"),
    "horizon": ("policy",),
    "actions": ("policy",),
    "layers": ("policy",),
    "image_size": ("policy",),
}


@dataclass(frozen=True, kw_only=True)
class TrainCommand(Command):
    recipe: str = option(
        REQUIRED, "; ".join(f"{name}, {r[1]}" for name, r in RECIPES.items()) + ".", flag="NAME"
    )
    output: Path = option(REQUIRED, "The weights to write.", flag="-o --output")
    data: Path | None = option(
        None,
        "Recordings, pictures, a LeRobot dataset or texts. Without it, `policy` and `ceed` record"
        " Meta-World's scripted experts, and `speech-drafter` uses status reports.",
        metavar="FOLDER",
    )
    work: Path | None = option(
        None, "For cached features and resuming.", unset="~/.cache/foretell/training", metavar="FOLDER"
    )
    epochs: int | None = option(None, "Passes over the data.", unset="the recipe's")
    minutes: float | None = option(
        None, "For a robot: train for at most this long, once the data is read.", unset="no limit", gt=0
    )
    episodes: str | None = option(
        None,
        "For a robot: the dataset's episodes to use, such as `0-19,25`. A bare N is the first N.",
        unset="all",
        pattern=EPISODES_PATTERN,
        metavar="LIST",
    )
    horizon: int | None = option(None, "For `policy`: actions in a chunk.", unset="8", ge=1, le=MAX_HORIZON)
    actions: Literal["auto", "absolute", "relative", "unmeasured"] = option(
        "auto",
        "For `policy`: whether actions are targets that the state measures. `auto` asks the data."
        " `unmeasured` also allows targets that it does not measure, whose first move has no limit.",
    )
    layers: int | None = option(None, "For `policy --model`: the decoder's layers to keep.", unset="6", ge=1)
    image_size: int | None = option(
        None, "For `policy --model`: the pixels along a picture's edge.", unset="128", ge=1, le=256
    )
    seed: int = option(0, "Seeds the initial weights and the order of the data.")
    credit: str = option("", "Whose data it is, to be stored with the weights.")
    lail: str | None = option(
        None,
        "For `label-context`: add this Llama-family model's loss.",
        metavar="LANGUAGE_MODEL",
        is_path=True,
    )
    init: str | None = option(
        None,
        "For `eagle`: a drafter to go on training.",
        unset="the shipped one, if it fits the model",
        metavar="FILE",
        is_path=True,
    )
    model: ModelOptions

    @classmethod
    def flags(cls) -> dict[str, Option]:
        flags, shared = flags_of(cls), ModelOptions.declared()
        flags["recipe"] = replace(flags["recipe"], type=Literal[*RECIPES])
        model = replace(
            shared["model"],
            help="The frozen model to train for. For `policy`, a SmolVLM to build on.",
            unset="the recipe's",
        )
        return flags | {"model": model, "device": shared["device"], "threads": shared["threads"]}

    def run(self) -> int:
        """Print the recipe's measured result."""
        for name, recipes in _ONLY_FOR.items():
            if name in self.given and self.recipe not in recipes:
                raise OptionError(
                    f"--{name.replace('_', '-')} applies to {' and '.join(recipes)}, not to {self.recipe}"
                )
        require_server_extra("`foretell train`")
        from foretell.training.run import Run

        shared = {each.name: self.given[each.name] for each in fields(Run) if each.name in self.given}
        shared.update(data=self.data, model=self.model)
        run = Run(**shared)
        logging.getLogger("foretell").setLevel(logging.INFO)
        self._check_files(run.work)
        notice = f"Stopped. Run the same command again to resume from the work in {run.work}."
        with interrupt.finishing(lambda: terminal.say(notice)):
            train = importlib.import_module(f"foretell.training.{RECIPES[self.recipe][0]}").train
            result = train(run) if self.lail is None else train(run, self.lail)
        write(json_line(result))
        return 0

    def _check_files(self, work: Path) -> None:
        """A place that cannot take the weights must be found before training."""
        models = [*files.model_files(self.model), *filter(None, [self.lail, self.init])]
        files.protect_inputs(models, self.output)
        files.check_distinct(self.output, (path for model in models for path in Path(model).rglob("*")))
        if self.data is not None:  # The weights of an earlier run may lie among the data, and are none of it.
            files.check_distinct(self.output, (p for p in self.data.rglob("*") if p.suffix != ".safetensors"))
        for path in (self.output, work / "state"):
            # Folders are made as they are needed, so the first part of the path that is missing is tried.
            check_writable(next((p for p in reversed(path.parents) if not os.path.lexists(p)), path))
