"""Carries Foretell's own log records, and nothing of Ray's, from Ray's processes to the launcher.

Each process appends lines of JSON to one file, which the launcher follows.
"""

import contextlib
import json
import logging
import os
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

from foretell.api.errors import ForetellError

logger = logging.getLogger(__name__)

PATH_VARIABLE = "FORETELL_NOTICES"
MAX_BYTES = 16 << 20

Stage = Literal["ready", "drained"]


class _Pipeline(Protocol):
    info: Any


PipelineT = TypeVar("PipelineT", bound=_Pipeline)


@dataclass(frozen=True)
class Notice:
    logger: str
    level: int
    message: str
    error: str | None
    """The name of an error class, if the process cannot start."""
    stage: Stage | None
    """Every application is running, or has finished its calls."""


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        error, stage = getattr(record, "error", None), getattr(record, "stage", None)
        return json.dumps(vars(Notice(record.name, record.levelno, super().format(record), error, stage)))


class _Handler(logging.Handler):
    """A record is dropped if the disk is full, or if nobody reads the file and it has grown too large."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError), Path(os.environ[PATH_VARIABLE]).open("ab", buffering=0) as file:
            if file.tell() < MAX_BYTES:
                file.write(f"\n{self.format(record)}\n".encode())  # The first ends a line that was cut short.


def _without_user_text(record: logging.LogRecord) -> bool:
    """An exception's message may quote a request. Its type and its frames cannot."""
    if record.exc_info and (error := record.exc_info[1]) and not hasattr(record, "error"):
        frames = "".join(traceback.format_tb(error.__traceback__))
        record.exc_info, record.exc_text = None, f"{frames}{type(error).__name__}"
    return True


def publish() -> None:
    """Send this process's records to its node's launcher, or without one to Ray's log of the process."""
    own = logging.getLogger("foretell")
    if not own.handlers:
        handler = _Handler() if PATH_VARIABLE in os.environ else logging.StreamHandler()
        handler.setFormatter(_Formatter() if PATH_VARIABLE in os.environ else None)
        handler.addFilter(_without_user_text)
        own.addHandler(handler)
        own.setLevel(logging.WARNING)
        own.propagate = False
        logging.getLogger("foretell.services").setLevel(logging.INFO)
        # Warnings about an input may quote its tags. They go to the client that sent it.
        logging.getLogger("foretell.media").setLevel(logging.ERROR)


def announce(stage: Stage) -> None:
    logger.info(stage, extra={"stage": stage})


@contextlib.contextmanager
def fatal_errors() -> Iterator[None]:
    """Report why a process cannot start. Serve would bury the message in a traceback, and retry."""
    publish()
    try:
        yield
    except ForetellError as error:
        logger.critical("%s", error, extra={"error": type(error).__name__})
        raise
    except Exception:
        logger.critical("the server failed to start", exc_info=True, extra={"error": "UnavailableError"})
        raise


def describe(info: Any) -> str:
    """A pipeline's `info`, in one line."""
    line = f"{info.model}, {info.precision} on {info.device}, {info.backend} back end, {info.threads} threads"
    drafter = f"; drafter: {info.drafter}" if info.drafter else ""
    helpers = f"; with {' and '.join(info.helpers)}" if info.helpers else ""
    return line + drafter + helpers


class Follower:
    """The launcher's side. It removes the file once it is large, and writers then start another."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0

    def read(self) -> list[Notice]:
        """The whole lines written since the last call."""
        try:
            with self._path.open("rb") as file:
                if full := self._position > MAX_BYTES // 16:
                    self._path.unlink()
                file.seek(self._position)
                data = file.read()
        except FileNotFoundError:
            return []
        data = data[: data.rfind(b"\n") + 1]
        self._position = 0 if full else self._position + len(data)
        notices = []
        for line in data.splitlines():
            with contextlib.suppress(ValueError):
                notices.append(Notice(**json.loads(line)))
        return notices
