"""Buffered reading of bytes, with one interface for files and for streams that are still arriving."""

import contextlib
import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, BinaryIO

from foretell.api.errors import InputError

READ_BYTES = 1 << 16

_URL = re.compile(r"[a-z][a-z0-9+.-]+:/|data:", re.IGNORECASE)
"""The start of a URL, even after `Path` has turned `//` into `/`. A Windows drive does not match."""


def open_path(path: str | os.PathLike[str]) -> BinaryIO:
    # Python opens the file, so FFmpeg never sees a name that it could take for a protocol.
    name = os.fspath(path)
    try:
        return Path(path).open("rb")
    except OSError as error:
        if _URL.match(name):
            raise InputError(f"cannot open {name[:200]}: URLs are not fetched; give a local file") from None
        raise InputError(f"cannot open {name}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"cannot open {name!r}: {error}") from error


@contextlib.contextmanager
def error_prefix(name: str | None) -> Iterator[None]:
    """Start the message of any `InputError` with the name of the input, as a request may have several."""
    try:
        yield
    except InputError as error:
        if not name:
            raise
        raise InputError(f"{name}: {error}") from error.__cause__


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """The rest of a file. From a pipe, each chunk is what has arrived, without waiting for more."""
    read = file.read1 if isinstance(file, io.BufferedReader) else file.read
    try:
        while chunk := read(READ_BYTES):
            yield chunk
    except OSError as error:
        raise InputError(f"the input cannot be read: {error.strerror or error}") from error


class Reader:
    """Bytes in order, with lookahead. It waits for no more of them than it was asked for."""

    size: int | None = None
    """The position of the end. None for a stream, which cannot seek."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._buffer = bytearray()
        self.position = 0
        self.ended = False
        """Whether a read has reached the end."""

    def peek(self, count: int) -> bytes:
        """The next `count` bytes, or fewer at the end, left in place."""
        while len(self._buffer) < count and not self.ended:
            chunk = next(self._chunks, None)
            if chunk is None:
                self.ended = True
            else:
                self._buffer += chunk
        return bytes(self._buffer[:count])

    def read(self, count: int) -> bytes:
        """The next `count` bytes, or fewer at the end."""
        data = self.peek(count)
        del self._buffer[:count]
        self.position += len(data)
        return data

    def read_some(self, limit: int = READ_BYTES) -> bytes:
        """What has arrived, up to `limit` bytes. Empty only at the end."""
        return self.read(min(limit, len(self._buffer)) if self.peek(1) else 0)

    def skip(self, count: int) -> None:
        while count > 0 and (data := self.read_some(min(count, READ_BYTES))):
            count -= len(data)

    def seek(self, position: int) -> None:
        raise io.UnsupportedOperation("a stream cannot seek")


class FileReader(Reader):
    """A seekable file, from where it stands."""

    size: int

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(())
        self._file = file
        start = file.tell()
        self.size = file.seek(0, io.SEEK_END)
        self.seek(start)

    def seek(self, position: int) -> None:
        # A hostile offset may be beyond what the system can seek to.
        self._file.seek(min(position, self.size))
        self._chunks = read_chunks(self._file)
        self._buffer.clear()
        self.position = position
        self.ended = False
