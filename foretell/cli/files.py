"""A command's files. A bad input stops no other, no output replaces an input, and stopping loses nothing."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from foretell.api import interrupt
from foretell.api.errors import ForetellError, InputError, OptionError
from foretell.api.options import ModelOptions
from foretell.cli import terminal
from foretell.media.writers import FileWriter

STDIO = "-"
"""The file name for standard input, or for standard output."""

_File = int | str | Path
_DESCRIPTORS: dict[_File, str] = {0: "standard input", 1: "standard output"}


def report_failure(name: str, error: ForetellError) -> str:
    """Say on standard error why an input failed, and return the error's message."""
    if isinstance(error, OptionError):
        raise error  # It would fail every other input too.
    message = str(error)
    terminal.error(terminal.plain(message if f" {name}:" in f" {message}" else f"{name}: {message}"))
    return message


def can_reopen(name: str) -> bool:
    return name != STDIO and not is_stream(name)


def is_stream(name: str) -> bool:
    """Whether an input is a pipe or a device."""
    status = _stat(0 if name == STDIO else name)
    return status is not None and not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode))


def is_folder(name: str | Path) -> bool:
    return name != STDIO and os.path.isdir(name)  # noqa: PTH112 (`Path.is_dir` raises for a name that is too long)


def standard_input() -> BinaryIO:
    # Unbuffered: Python aborts at exit if another thread is waiting inside `sys.stdin`.
    try:
        return os.fdopen(0, "rb", buffering=0, closefd=False)
    except OSError as error:
        raise InputError(f"cannot read standard input: {error.strerror}") from error


def model_files(model: ModelOptions) -> list[str]:
    paths = model.map_paths(os.path.expanduser).paths().values()
    return [path for each in paths for path in ([each] if isinstance(each, str) else each)]


def protect_inputs(inputs: Sequence[str | Path], *outputs: Path | None) -> None:
    """Refuse a redirected standard output, or any of the `outputs`, that is one of the inputs."""
    sources = [0 if name == STDIO else name for name in inputs]
    _check_distinct([1], sources)
    _check_distinct(filter(None, outputs), [1, *sources])


def check_distinct(output: _File, others: Iterable[_File]) -> None:
    """Refuse an output that is the same file as another, under any name or link."""
    _check_distinct([output], others)


def _check_distinct(outputs: Iterable[_File], others: Iterable[_File]) -> None:
    # A device, a pipe or a new name has no bytes to lose.
    at_risk = {(s.st_dev, s.st_ino): o for o in outputs if (s := _stat(o)) and stat.S_ISREG(s.st_mode)}
    for other in others if at_risk else ():
        if (status := _stat(other)) and (output := at_risk.get((status.st_dev, status.st_ino))) is not None:
            written, read = _DESCRIPTORS.get(output, output), _DESCRIPTORS.get(other, f"the input {other}")
            raise OptionError(f"cannot write {written}: it is the same file as {read}")


def _stat(file: _File) -> os.stat_result | None:
    try:
        return os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    except (OSError, ValueError):
        return None


@contextlib.contextmanager
def saving(writer: FileWriter) -> Iterator[None]:
    """Close the writer however the block ends. Without a commit, say where the unfinished result is."""
    file = writer.file

    @interrupt.deferred()
    def finish() -> None:
        reported = file.damaged
        try:
            writer.close()
        except ForetellError as error:
            if not reported:
                terminal.error(terminal.plain(str(error)))
        if file.damaged:
            file.discard()
        partial, file.partial = file.partial, None
        if partial is not None:
            terminal.say(terminal.plain(f"{file.path} is unchanged. This run's output is in {partial}"))

    with interrupt.finishing(finish):
        try:
            yield
        finally:
            finish()
