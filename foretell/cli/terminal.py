"""The standard streams. Nothing from a model, a server or a file's name acts on a terminal."""

import contextlib
import io
import logging
import os
import re
import sys
from typing import Any

from foretell.api import interrupt

# Control characters, direction overrides, and the surrogates that stand for a file name's stray bytes.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """One line of text that a terminal only displays."""
    return _UNSAFE.sub(lambda match: " " if match[0].isspace() else "\ufffd", text)


def escape_json(line: str) -> str:
    """JSON may hold some unsafe characters raw. As escapes they mean the same."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


def say(message: str) -> None:
    """Print a notice on standard error. If that cannot be written, the command goes on without it."""
    if sys.stderr is not None:
        with interrupt.deferred(), contextlib.suppress(OSError):
            print("\n".join(map(plain, message.split("\n"))), file=sys.stderr, flush=True)


def error(message: str) -> None:
    say(f"error: {message}")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        say(prefix + self.format(record))


class OutputError(Exception):
    """Standard output cannot be written. It ends the command, and is no fault of the input in hand."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(f"cannot write to standard output: {cause.strerror}")
        self.broken_pipe = isinstance(cause, BrokenPipeError)


class _StandardOutput(io.FileIO):
    """Raises `OutputError` once, whoever writes. It then drops bytes, so Python's last flush is quiet."""

    _failed = False

    def write(self, data: Any) -> int:
        if self._failed:
            return len(data)
        try:
            return super().write(data)
        except OSError as error:
            self._failed = True
            raise OutputError(error) from error


def set_up() -> None:
    """Write UTF-8 whatever the locale, and show Foretell's log records."""
    if sys.stdout is sys.__stdout__ and not os.isatty(1):
        # If standard output is closed, a descriptor that is only for reading fails in the same way.
        descriptor = os.open(os.devnull, os.O_RDONLY) if sys.stdout is None else 1
        sys.stdout = io.TextIOWrapper(
            io.BufferedWriter(_StandardOutput(descriptor, "w", closefd=False)), "utf-8"
        )
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    logger = logging.getLogger("foretell")
    logger.handlers = [_Handler()]
    logger.propagate = False
    for name in ("foretell.services", "foretell.models.download"):
        logging.getLogger(name).setLevel(logging.INFO)
