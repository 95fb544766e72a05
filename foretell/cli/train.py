"""`foretell train`."""

import json
import logging
from collections.abc import Mapping

from foretell.cli import terminal
from foretell.training.run import Run

_INTERRUPTED = 130


def run(recipe: str, plan: Run, lail: str | None) -> int:
    """Print the recipe's measured result, and return the exit status."""
    logging.getLogger("foretell").setLevel(logging.INFO)
    try:
        result = _train(recipe, plan, lail)
    except KeyboardInterrupt:
        terminal.say(f"Stopped. Run the same command again to resume from the work in {plan.work}.")
        return _INTERRUPTED
    print(terminal.escape_json(json.dumps(result, ensure_ascii=False)))
    return 0


def _train(recipe: str, plan: Run, lail: str | None) -> Mapping[str, object]:
    if recipe == "hybrid":
        from foretell.asr.hybrid.recipe import train as train_hybrid

        return train_hybrid(plan)
    if recipe == "eagle":
        from foretell.vlm.eagle.recipe import train as train_eagle

        return train_eagle(plan)
    if recipe == "policy":
        from foretell.vla.small.recipe import train as train_policy

        return train_policy(plan)
    if recipe == "ceed":
        from foretell.vla.small.ceed import train as train_ceed

        return train_ceed(plan)
    if recipe == "voice":
        from foretell.tts.voice.recipe import train as train_voice

        return train_voice(plan)
    if recipe == "speech-drafter":
        from foretell.pipelines.listener import listener
        from foretell.tts.drafter.recipe import train as train_drafter

        with listener(plan.model) as hear:
            return train_drafter(plan, hear)
    from foretell.asr.ctc.recipe import train as train_label_context

    return train_label_context(plan, lail)
