"""What each view of the pictures does for the trained drafter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from benchmarks.vlm.runs import Run, acceptance, ask, speed
from foretell import DescribeOptions, Describer
from foretell.api.vision import DraftVisual


def compare(
    describer: Describer,
    title: str,
    inputs: Sequence[Sequence[object]],
    prompt: str,
    options: DescribeOptions,
) -> None:
    """The decoding time includes the drafter's prefill, which is what compression shortens."""
    settings = {name: replace(options, draft="eagle", draft_visual=name) for name in get_args(DraftVisual)}
    settings["none"] = replace(options, draft="none")
    runs: dict[str, list[Run]] = {name: [] for name in settings}
    for pictures in inputs:
        for name in reversed(settings):
            runs[name].append(ask(describer, list(pictures), prompt, settings[name]))
    print(f"{title}, {len(inputs)} answers")
    for name in get_args(DraftVisual):
        print(f"  {name:12} {acceptance(runs[name])} tokens a pass, {speed(runs[name], runs['none'])}")
