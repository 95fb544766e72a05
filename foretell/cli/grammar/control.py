"""The options that `rollout` and `replay` share: which policy, and how it is to act."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import typer

from foretell.api.control import ControlOptions
from foretell.api.errors import OptionError
from foretell.api.options import ModelOptions
from foretell.cli.grammar.shared import DRAFTS, Bits, Device, Server, Threads, choose_model

ReportFormat = Annotated[Literal["text", "json"], typer.Option("--format", help="What to print.")]

_DEFAULT = ControlOptions()
_Number = TypeVar("_Number", int, float)


class Policy(NamedTuple):
    model: ModelOptions | str
    """What to load, or a server's address."""
    options: ControlOptions


def _choose_policy(
    horizon: Annotated[int | None, typer.Option(help="Actions in a chunk. [default: the policy's]")] = None,
    norm_key: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which of a checkpoint's action statistics to use.")
    ] = None,
    crop: Annotated[
        float, typer.Option(help="The share of each picture's area to keep, around its centre.")
    ] = _DEFAULT.crop,
    gripper_values: Annotated[
        str | None, typer.Option(metavar="LOW,HIGH", help="What to send for each half of a gripper's range.")
    ] = None,
    max_action: Annotated[
        str | None, typer.Option(metavar="X,...", help="The largest size of every value, or of each.")
    ] = None,
    max_change: Annotated[
        str | None, typer.Option(metavar="X,...", help="The most that a value may change in a step.")
    ] = None,
    early_exit: Annotated[
        int, typer.Option(help="Stop Jacobi iteration after this many passes. Above 0 is lossy.")
    ] = _DEFAULT.early_exit,
    tolerance: Annotated[
        str | None,
        typer.Option(metavar="N,...", help="The bins by which a drafted value may be off. Above 0 is lossy."),
    ] = None,
    keep_visual: Annotated[
        float, typer.Option(help="The share of the visual tokens to read. Under 1 is lossy.")
    ] = _DEFAULT.keep_visual,
    max_reuses: Annotated[
        int, typer.Option(help="Replies in a row that may carry a steady motion on. Above 0 is lossy.")
    ] = _DEFAULT.max_reuses,
    reuse_change: Annotated[
        float, typer.Option(help="There is no reuse if part of a picture has changed by more.")
    ] = _DEFAULT.reuse_change,
    draft: Annotated[str, typer.Option(help=", ".join(DRAFTS["vla"]) + ".")] = _DEFAULT.draft,
    server: Server = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="metaworld; metaworld-distilled, for --early-exit 2; a file from `foretell train`;"
            " or an OpenVLA, by hub name or folder. [default: metaworld]"
        ),
    ] = None,
    precision: Bits = None,
    device: Device = None,
    threads: Threads = None,
) -> Policy:
    engine, request_draft = choose_model(
        "vla", server, draft, model=model, precision=precision, device=device, threads=threads
    )
    options = ControlOptions(
        draft=request_draft,
        horizon=horizon,
        norm_key=norm_key,
        crop=crop,
        gripper_values=_numbers("--gripper-values", gripper_values, float),
        max_action=_numbers("--max-action", max_action, float),
        max_change=_numbers("--max-change", max_change, float),
        early_exit=early_exit,
        tolerance=_numbers("--tolerance", tolerance, int),
        keep_visual=keep_visual,
        max_reuses=max_reuses,
        reuse_change=reuse_change,
    )
    return Policy(engine, options)


def _numbers(flag: str, text: str | None, kind: type[_Number]) -> tuple[_Number, ...]:
    try:
        return () if text is None else tuple(kind(part) for part in text.split(","))
    except ValueError:
        numbers = "whole numbers" if kind is int else "numbers"
        raise OptionError(f"{flag} takes {numbers} with commas between, not {text!r}") from None


def with_policy(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, a `Policy`, by the options above. Typer has no option groups."""
    shared = inspect.signature(_choose_policy).parameters
    parameters = [*list(inspect.signature(command).parameters.values())[1:], *shared.values()]

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        policy = _choose_policy(**{name: values.pop(name) for name in shared})
        command(policy, **values)

    vars(wrapper)["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
