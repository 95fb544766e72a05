"""What the commands that work through a list of inputs share."""

import contextlib
import functools
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO, ParamSpec, cast

import foretell
from foretell.api import interrupt
from foretell.api.errors import ForetellError, InputError, OptionError
from foretell.api.options import ModelOptions
from foretell.cli import terminal
from foretell.cli.output import Format
from foretell.services.notices import PipelineT, describe

if TYPE_CHECKING:
    from foretell import Client

STDIN = "-"

P = ParamSpec("P")


def check(files: Sequence[str], output_format: Format) -> None:
    if files.count(STDIN) > 1:
        raise OptionError("standard input can be read only once")
    if len(files) > 1 and output_format in ("srt", "vtt"):
        raise OptionError(
            f"--format {output_format} takes one input, since subtitles cannot be joined:"
            " run the command once for each file, or use --format json"
        )


def open_engine(model: ModelOptions | str, load: Callable[[ModelOptions], PipelineT]) -> "Client | PipelineT":
    """A client of the server at an address, or a pipeline in this process."""
    if isinstance(model, str):
        return foretell.Client(model)
    pipeline = load(model)
    terminal.say(describe(pipeline.info))
    return pipeline


@contextlib.contextmanager
def engine_on_demand(
    model: ModelOptions | str, load: Callable[[ModelOptions], PipelineT]
) -> "Iterator[Callable[[], Client | PipelineT]]":
    """As `open_engine`, at the first call. Inputs that are refused then cost no model."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def engine() -> "Client | PipelineT":
            opened = open_engine(model, load)
            stack.enter_context(cast("contextlib.AbstractContextManager[object]", opened))
            return opened

        yield engine


def refusals(names: Sequence[str], probe: Callable[[str], object]) -> dict[str, str]:
    """Report at once each of several inputs that `probe` refuses, and return the causes by name.

    A pipe can be read only once, so it waits for its turn, as does an input that is alone.
    """
    if len(names) < 2:
        return {}
    interrupt.release()  # The list may be long. Its output is whole lines, so an empty one is valid.
    causes = {}
    for name in dict.fromkeys(names):
        if can_reopen(name):
            try:
                probe(name)
            except InputError as error:
                causes[name] = report(name, error)
    return causes


def can_reopen(name: str) -> bool:
    return name != STDIN and not is_stream(name)


def is_stream(name: str) -> bool:
    """Whether an input is a pipe or a device."""
    try:
        mode = os.stat(0 if name == STDIN else name).st_mode  # noqa: PTH116
    except (OSError, ValueError):
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def standard_input() -> BinaryIO:
    # Unbuffered: Python aborts at exit if another thread is waiting inside `sys.stdin`.
    try:
        return os.fdopen(0, "rb", buffering=0, closefd=False)
    except OSError as error:
        raise InputError(f"cannot read standard input: {error.strerror}") from error


def exit_status(successes: Iterable[bool]) -> int:
    """Run every input, whatever became of the others."""
    return 0 if all(list(successes)) else 1


def report(name: str, error: ForetellError) -> str:
    """Say on standard error why an input failed, and return the cause."""
    if isinstance(error, OptionError):
        raise error  # It would fail every other input too.
    message = str(error)
    terminal.error(terminal.plain(message if f" {name}:" in f" {message}" else f"{name}: {message}"))
    return message


def write(text: str) -> None:
    with interrupt.deferred():
        print(text, end="", flush=True)


def emit(render: Callable[P, str], *arguments: P.args, **named: P.kwargs) -> None:
    """Write what a format's method returns. Ctrl-C cannot come between its change of state and the write."""
    with interrupt.deferred():
        write(render(*arguments, **named))
