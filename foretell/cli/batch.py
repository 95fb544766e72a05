"""What the commands that work through a list of inputs share."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, BinaryIO

import foretell
from foretell.api.errors import ForetellError, OptionError
from foretell.api.options import ModelOptions
from foretell.cli import terminal
from foretell.cli.output import Format
from foretell.services.notices import PipelineT, describe

if TYPE_CHECKING:
    from foretell import Client

STDIN = "-"
_BROKEN_PIPE = 141  # as a shell reports a death by SIGPIPE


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


def standard_input() -> BinaryIO:
    # Unbuffered: Python aborts at exit if another thread is waiting inside `sys.stdin`.
    return os.fdopen(0, "rb", buffering=0, closefd=False)


def exit_status(successes: Iterable[bool]) -> int:
    """Run every input, whatever became of the others."""
    try:
        return 0 if all(list(successes)) else 1
    except BrokenPipeError:
        # Python flushes standard output again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE


def report(name: str, error: ForetellError) -> str:
    """Say on standard error why an input failed, and return the cause."""
    if isinstance(error, OptionError):
        raise error  # It would fail every other input too.
    message = str(error)
    terminal.error(terminal.plain(message if f" {name}:" in f" {message}" else f"{name}: {message}"))
    return message


def write(text: str) -> None:
    print(text, end="", flush=True)
