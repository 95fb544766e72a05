"""Options that several commands take."""

import os
from typing import Annotated, Any

import typer

from foretell.api.errors import OptionError
from foretell.api.options import Precision

DRAFTS = ("auto", "none", "hypothesis", "hybrid")
"""What a request may ask for. Any other `--draft` is something for the process to load."""

Model = Annotated[
    str | None,
    typer.Option(help="Whisper or wav2vec2, by hub name or folder. [default: openai/whisper-base]"),
]
Bits = Annotated[Precision | None, typer.Option(help="[default: int8 on a CPU, bf16 on CUDA]")]
Device = Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N. [default: auto]")]
Threads = Annotated[int | None, typer.Option(help="CPU threads for the model. [default: one a core]")]
LanguageModel = Annotated[
    str | None, typer.Option(metavar="NAME", help="A Llama-family model that helps to choose the text.")
]
Head = Annotated[
    str | None, typer.Option(metavar="FILE", help="For a CTC model, from `foretell train label-context`.")
]
Language = Annotated[
    str | None, typer.Option(help="A code such as en, or several to choose among: en,fr. [default: any]")
]


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def languages(codes: str | None) -> tuple[str, ...]:
    return () if codes is None else tuple(code.strip() for code in codes.split(","))


def check_drafter(name: str) -> None:
    """A mistyped name should not be looked for on the hub."""
    if "/" not in name and not os.path.lexists(name):
        raise OptionError(
            f"--draft {name!r} is not a file, a folder or a hub name such as openai/whisper-tiny,"
            f" nor one of a request's {', '.join(DRAFTS)}"
        )
