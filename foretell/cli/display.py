"""What a terminal shows while an input is being transcribed: live captions, or a progress bar."""

import sys
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from foretell.api import interrupt
from foretell.api.events import Event, Final, Partial
from foretell.cli.terminal import plain

PROGRESS_SECONDS = 60
"""Files at least this long get a progress bar."""


class Display:
    """Draws on standard error, and only if that is a terminal. It leaves nothing behind."""

    def __init__(self, name: str, duration: float | None, *, live: bool) -> None:
        self._name = plain(name)
        self._total = duration if duration and duration >= PROGRESS_SECONDS and not live else None
        self._time = 0.0
        self._partials: dict[int, Partial] = {}
        self._live = None
        if (live or self._total) and sys.stderr.isatty():
            console = Console(file=sys.stderr)
            # Standard output must not be redirected to this console: it may be a file.
            self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)

    @interrupt.deferred()
    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        self.draw()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @interrupt.deferred()
    def close(self) -> None:
        self.clear()
        if self._live:
            self._live.stop()
            self._live = None

    def update(self, event: Event) -> None:
        if isinstance(event, Partial):
            self._partials[event.channel] = event
        elif isinstance(event, Final):
            self._partials.pop(event.channel, None)
            self._time = max(self._time, event.end)

    @interrupt.deferred()
    def clear(self) -> None:
        """Make way for a result, since standard output may be the same terminal."""
        if self._live:
            self._live.update("", refresh=True)

    @interrupt.deferred()
    def draw(self) -> None:
        if self._live:
            self._live.update(self._bar(self._total) if self._total else self._captions(), refresh=True)

    def _captions(self) -> Text:
        # `Text` takes strings literally, where rich would read a plain string as markup.
        return Text("\n").join(
            Text.assemble((plain(partial.settled), "bold"), (plain(partial.tentative), "dim italic"))
            for _, partial in sorted(self._partials.items())
        )

    def _bar(self, total: float) -> Table:
        row = Table.grid(padding=(0, 1))
        name = Text(self._name, no_wrap=True, overflow="ellipsis")
        times = Text(f"{_clock(self._time)} of {_clock(total)}", no_wrap=True)
        row.add_row(name, ProgressBar(total, self._time, width=30), times)
        return row


def _clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}:{rest:02}"
