"""Options that several commands take."""

import os
import re
from typing import Annotated, Any

import typer

from foretell.api.control import ControlOptions
from foretell.api.errors import OptionError
from foretell.api.options import ModelOptions, Precision
from foretell.api.speak import SpeakOptions
from foretell.api.vision import DescribeOptions
from foretell.cli.output import Format

DRAFTS = {
    "asr": ("auto", "none", "hypothesis", "hybrid"),
    "vlm": DescribeOptions.declared()["draft"].choices,
    "vla": ControlOptions.declared()["draft"].choices,
    "tts": SpeakOptions.declared()["draft"].choices,
}
"""What a request to each application may ask for. Any other `--draft` is for the process to load."""

_FLAGS = {"language_model": "lm"}

Server = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Use this server's model. For TLS, grpcs://HOST:PORT.")
]
OutputFormat = Annotated[Format, typer.Option("--format", help="What to print.")]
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
    """Only the form of each code is checked here. The model says which languages it has."""
    parts = () if codes is None else tuple(code.strip() for code in codes.split(","))
    for code in parts:
        if not re.fullmatch(r"[A-Za-z]{2,3}([-_]\w+)*", code):
            raise OptionError(f"--language takes codes, such as en or en,fr, not {code!r}")
    return parts


def check_drafter(application: str, name: str) -> None:
    """A mistyped name should not be looked for on the hub."""
    if application == "vla":
        raise OptionError(
            f"--draft {name!r} is not one of a request's {', '.join(DRAFTS[application])},"
            " and a policy takes no drafter file"
        )
    if "/" not in name and not os.path.lexists(name):
        kinds = (
            "a file, a folder or a hub name such as openai/whisper-tiny" if application == "asr" else "a file"
        )
        raise OptionError(
            f"--draft {name!r} is not {kinds}, nor one of a request's {', '.join(DRAFTS[application])}"
        )


def choose_model(
    application: str, server: str | None, draft: str, **flags: Any
) -> tuple[ModelOptions | str, Any]:
    """The model to load from `flags`, or else the server's address; and the `draft` of a request."""
    own, drafts = given(**flags), DRAFTS[application]
    if server is not None:
        if own:
            name = next(iter(own))
            raise OptionError(
                f"--{_FLAGS.get(name, name)} cannot be used with --server: give it to `foretell serve`"
            )
        if draft not in drafts:
            raise OptionError(
                f"with --server, --draft is one of {', '.join(drafts)}, not {draft!r}:"
                " give a file or a model to `foretell serve`"
            )
        return server, draft
    if draft in drafts:
        return ModelOptions(**own), draft
    check_drafter(application, draft)
    return ModelOptions(**own, drafter=draft), "auto"
