"""A command's output files: they never replace its inputs, and a run that stops early loses nothing."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from foretell.api import interrupt
from foretell.api.errors import ForetellError, OptionError
from foretell.api.options import ModelOptions
from foretell.cli import terminal
from foretell.cli.batch import STDIN
from foretell.media.output import OutputFile

_File = int | str | Path
_STREAMS: dict[_File, str] = {0: "standard input", 1: "standard output"}


class Writer(Protocol):
    file: OutputFile

    def close(self) -> None: ...


def model_files(model: ModelOptions | str) -> list[str]:
    """The names in the options that may be files. A server's address has none."""
    names = () if isinstance(model, str) else model.paths().values()
    return [os.path.expanduser(name) for name in names if name]  # noqa: PTH111


def protect_inputs(inputs: Sequence[str | Path], output: Path | None = None) -> None:
    """Refuse a redirected standard output, or an `output`, that is one of the inputs."""
    sources = [0 if name == STDIN else name for name in inputs]
    check_distinct(1, sources)
    if output is not None:
        check_distinct(output, [1, *sources])


def check_distinct(output: _File, others: Iterable[_File]) -> None:
    """Refuse an output that is the same file as another, under any name or link."""
    if (identity := _identity(output)) is not None:
        for other in others:
            if _identity(other) == identity:
                written, read = _STREAMS.get(output, output), _STREAMS.get(other, f"the input {other}")
                raise OptionError(f"cannot write {written}: it is the same file as {read}")


def _identity(file: _File) -> tuple[int, int] | None:
    """None for a device, a pipe or a name that leads nowhere, which have no bytes to lose."""
    try:
        status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


@contextlib.contextmanager
def saving(writer: Writer | None) -> Iterator[None]:
    """Close the writer however the block ends. Without a commit, say where the unfinished result is."""
    if writer is None:
        yield
        return
    file = writer.file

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
            with interrupt.deferred():
                finish()
