"""The options of `foretell train`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from foretell.api.errors import OptionError
from foretell.api.extras import require_server_extra
from foretell.api.options import ModelOptions
from foretell.cli.grammar.shared import Device, Threads, given

Recipe = Literal["hybrid", "label-context", "eagle", "policy", "ceed", "voice", "speech-drafter"]


def train(
    recipe: Annotated[
        Recipe,
        typer.Argument(
            metavar="NAME",
            help="hybrid, a drafter for Whisper; label-context, a head for a CTC model;"
            " eagle, a drafter for a vision-language model; policy, a robot's policy;"
            " ceed, a policy distilled for early exit; voice, the demonstration voice;"
            " or speech-drafter, a drafter and its groups for a speech generator.",
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The weights to write.")],
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="Recordings (with manifest.jsonl for label-context), pictures, a LeRobot dataset or texts."
            " Without it, policy and ceed use Meta-World's experts, and speech-drafter status reports.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="The model to train for, by hub name or folder. [default: the recipe's]"),
    ] = None,
    device: Device = None,
    threads: Threads = None,
    work: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="For features and resuming. [default: ~/.cache/foretell/training]"
        ),
    ] = None,
    epochs: Annotated[int | None, typer.Option(help="[default: the recipe's]")] = None,
    seed: Annotated[int, typer.Option(help="Seeds the initial weights and the order of the data.")] = 0,
    credit: Annotated[str, typer.Option(help="Whose data it is, to be stored with the weights.")] = "",
    lail: Annotated[
        str | None,
        typer.Option(metavar="LANGUAGE_MODEL", help="For label-context: add this Llama-family model's loss."),
    ] = None,
) -> None:
    """Train a small part on a frozen model, a robot's policy or a voice."""
    if lail is not None and recipe != "label-context":
        raise OptionError(f"--lail applies to label-context, not to {recipe}")
    require_server_extra("`foretell train`")
    from foretell.cli.train import run
    from foretell.training.run import Run

    options = ModelOptions(**given(model=model, device=device, threads=threads))
    plan = Run(
        data=data, output=output, model=options, epochs=epochs, seed=seed, credit=credit, **given(work=work)
    )
    raise typer.Exit(run(recipe, plan, lail))
