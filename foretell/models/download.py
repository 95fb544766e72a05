"""Showing a download's size and progress: one changing line on a terminal, and elsewhere a few log lines."""

import io
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from huggingface_hub.utils.tqdm import tqdm
from rich.filesize import decimal

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)

_DELAY_SECONDS = 1.0  # by then every file has begun, so the total is known
_LOG_SECONDS = 30.0  # the longest time between two log lines; otherwise there is one for each tenth


class _Progress:
    def __init__(self, name: str) -> None:
        self._name, self._began = name, time.monotonic()
        self._on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._shown_at, self._tenths = 0.0, -1
        self.done = self.total = 0

    def update(self, done: int, total: int) -> None:
        """The hub has separate bars for bytes received and bytes written. The one that is ahead counts."""
        self.total = max(self.total, total)
        self.done, now = min(max(self.done, done), self.total), time.monotonic()
        if not self.total or now - self._began < _DELAY_SECONDS:
            return
        tenths = 10 * self.done // self.total
        if self._on_terminal or self._tenths < tenths < 10 or now - self._shown_at > _LOG_SECONDS:
            self._shown_at, self._tenths = now, tenths
            self.show(f"Downloading {self._name}: {100 * self.done // self.total}% of {decimal(self.total)}")

    def show(self, line: str) -> None:
        if self._on_terminal:
            _write(f"\r{line}\x1b[K")
        elif logger.hasHandlers():  # as in a server, whose launcher prints its replicas' records
            logger.info("%s", line)
        else:
            _write(f"{line}\n")

    def close(self) -> None:
        if self._on_terminal and self.total:
            _write("\n")


def _write(text: str) -> None:
    with suppress(OSError, AttributeError):  # a download goes on without a standard error
        sys.stderr.write(text)
        sys.stderr.flush()


@contextmanager
def download_progress(name: str) -> Iterator[type[tqdm]]:
    """A `tqdm_class` for the hub's client. `HF_HUB_DISABLE_PROGRESS_BARS=1` silences it."""
    progress, bars = _Progress(name), []

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})  # type: ignore[no-untyped-call]
            bars.append(self)

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B":  # another bar counts files
                progress.update(int(self.n), int(self.total or 0))

    try:
        yield Bar
        for bar in bars:
            bar.close()
        if progress.total:
            progress.show(f"Downloaded {name} ({decimal(progress.total)})")
    finally:
        for bar in bars:
            bar.disable = True  # or it would be displayed once more when it is collected
        progress.close()
