"""A file that is to be written."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

import av

from foretell.api.errors import ForetellError, OptionError


def check_writable(path: Path, suffixes: Collection[str]) -> None:
    """Leaves a file that is there as it is."""
    if path.suffix.lower() not in suffixes:
        raise OptionError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
    existed = os.path.lexists(path)
    try:
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}") from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, av.FFmpegError) as error:
        raise ForetellError(f"cannot write {path}: {error.strerror}") from error
