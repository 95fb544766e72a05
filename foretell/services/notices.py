"""Carries Foretell's own log records, and nothing of Ray's, from Ray's processes to the launcher.

Each process appends lines of JSON to one file, which the launcher follows.
"""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from foretell.api.errors import ForetellError

logger = logging.getLogger(__name__)

PATH_VARIABLE = "FORETELL_NOTICES"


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
    ready: bool
    """Every application is running."""


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        error, ready = getattr(record, "error", None), getattr(record, "ready", False)
        return json.dumps(vars(Notice(record.name, record.levelno, super().format(record), error, ready)))


def publish() -> None:
    """Send this process's records to the launcher."""
    handler = logging.FileHandler(os.environ[PATH_VARIABLE])
    handler.setFormatter(_Formatter())
    logging.getLogger("foretell").addHandler(handler)
    logging.getLogger("foretell").setLevel(logging.WARNING)
    logging.getLogger("foretell.services").setLevel(logging.INFO)


def announce_ready() -> None:
    logger.info("ready", extra={"ready": True})


@contextlib.contextmanager
def fatal_errors() -> Iterator[None]:
    """Report why a process cannot start. Serve would bury the message in a traceback, and retry."""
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
    """The launcher's side."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0
        path.touch()

    def read(self) -> list[Notice]:
        """The whole lines written since the last call."""
        with self._path.open("rb") as file:
            file.seek(self._position)
            data = file.read()
        data = data[: data.rfind(b"\n") + 1]
        self._position += len(data)
        return [Notice(**json.loads(line)) for line in data.splitlines()]
