"""Writing output files safely: one that exists is replaced only by a complete result."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

import av

from foretell.api import interrupt
from foretell.api.errors import ForetellError, OptionError


class OutputFile:
    """A new file, a device or a pipe is written directly, so it can be read while it grows.

    An existing `talk.wav` is left alone: the bytes go to `talk.partial.wav` until `commit`.
    """

    def __init__(self, path: Path, suffixes: Collection[str]) -> None:
        """Raises if the path cannot be written, and leaves nothing behind."""
        if path.suffix.lower() not in suffixes:
            raise OptionError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
        self.path = path
        self.partial: Path | None = None
        """The file beside `path` that is being written, if any."""
        self.damaged = False
        """Whether a write has failed."""
        check_writable(path)

    def begin(self) -> str:
        """The name to open. It is absolute, so that FFmpeg cannot take its start for a protocol."""
        if self.path.is_file():
            self.partial = _create_beside(self.path)
        return str(self.partial or self.path.absolute())

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            with interrupt.deferred():
                yield
        except (OSError, av.FFmpegError) as error:
            self.damaged = True
            raise ForetellError(f"cannot write {self.path}: {error.strerror}") from error

    def commit(self) -> None:
        """Put the partial file in the place of the old one. If that fails, both remain."""
        if self.partial is not None:
            with _as_option_error(self.path), interrupt.deferred():
                _replace(self.partial, self.path)
                self.partial = None

    def discard(self) -> None:
        partial, self.partial = self.partial, None
        if partial is not None:
            partial.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Raise `OptionError` unless `path` can be created or replaced. A pipe is not opened, as that ends it."""
    with _as_option_error(path), interrupt.deferred():
        try:
            mode = path.stat().st_mode
        except FileNotFoundError:
            path.resolve().touch(exist_ok=False)
            path.resolve().unlink()
            return
        if stat.S_ISDIR(mode) or not os.access(path, os.W_OK):
            code = errno.EISDIR if stat.S_ISDIR(mode) else errno.EACCES
            raise OSError(code, os.strerror(code))
        if stat.S_ISREG(mode):
            _create_beside(path).unlink()


def write_atomically(path: Path, content: bytes) -> None:
    """Write a whole file or nothing, and make its folder if need be."""
    with _as_option_error(path), interrupt.deferred():
        if path.exists() and not path.is_file():
            path.write_bytes(content)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = _create_beside(path)
        try:
            partial.write_bytes(content)
            _replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _as_option_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror}") from error


def _create_beside(path: Path) -> Path:
    """A new empty file next to the one that `path` leads to, with that file's owner and permissions."""
    real = path.resolve()
    stem = os.fsdecode(os.fsencode(real.stem)[:200])  # leaves room within a name's 255 bytes
    for number in itertools.count(1):
        partial = real.with_name(f"{stem}.partial{'' if number == 1 else f'-{number}'}{path.suffix}")
        with contextlib.suppress(FileExistsError):
            partial.touch(0o600 if real.exists() else 0o666, exist_ok=False)
            break
    # There may be no old file, or a file system without owners. Only root can give a file away.
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(partial, -1, real.stat().st_gid)
            os.chown(partial, real.stat().st_uid, -1)
    with contextlib.suppress(OSError):
        shutil.copymode(real, partial)
    return partial


def _replace(partial: Path, path: Path) -> None:
    if path.exists():  # The new bytes must be on the disk before the old ones go.
        with partial.open("ab") as file:
            os.fsync(file.fileno())
    partial.replace(path.resolve())
