"""`foretell train`."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

from foretell.api import interrupt
from foretell.cli import batch, files, terminal
from foretell.cli.output import json_line
from foretell.media.output import check_writable
from foretell.training.run import Run


def run(recipe: str, plan: Run, lail: str | None) -> int:
    """Print the recipe's measured result, and return the exit status."""
    logging.getLogger("foretell").setLevel(logging.INFO)
    _check_files(plan, lail)
    notice = f"Stopped. Run the same command again to resume from the work in {plan.work}."
    with interrupt.finishing(lambda: terminal.say(notice)):
        result = _train(recipe, plan, lail)
    batch.write(json_line(dict(result)))
    return 0


def _check_files(plan: Run, lail: str | None) -> None:
    """The weights are written last, so a place that cannot take them must be found before training."""
    models = [*files.model_files(plan.model), *([lail] if lail else [])]
    files.protect_inputs(models, plan.output)
    files.check_distinct(plan.output, (path for model in models for path in Path(model).rglob("*")))
    if plan.data is not None:  # The weights of an earlier run may lie among the data, and are none of it.
        files.check_distinct(plan.output, (p for p in plan.data.rglob("*") if p.suffix != ".safetensors"))
    for path in (plan.output, plan.work / "state"):
        # Folders are made as they are needed, so the first part of the path that is missing is tried.
        check_writable(next((p for p in reversed(path.parents) if not os.path.lexists(p)), path))


def _train(recipe: str, plan: Run, lail: str | None) -> Mapping[str, object]:
    if recipe == "hybrid":
        from foretell.training.asr.hybrid import train as train_hybrid

        return train_hybrid(plan)
    if recipe == "eagle":
        from foretell.training.vlm.eagle import train as train_eagle

        return train_eagle(plan)
    if recipe == "policy":
        from foretell.training.vla.policy import train as train_policy

        return train_policy(plan)
    if recipe == "ceed":
        from foretell.training.vla.ceed import train as train_ceed

        return train_ceed(plan)
    if recipe == "voice":
        from foretell.training.tts.voice import train as train_voice

        return train_voice(plan)
    if recipe == "speech-drafter":
        from foretell.training.tts.drafter import train as train_drafter
        from foretell.training.tts.listener import listener

        with listener(plan.model) as hear:
            return train_drafter(plan, hear)
    from foretell.training.asr.label_context import train as train_label_context

    return train_label_context(plan, lail)
