"""The plot of `foretell replay`: a policy's chunks over the recorded actions, with a panel for each value."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foretell.api.extras import require_extra
from foretell.cli import terminal
from foretell.media.output import OutputFile, write_atomically

_PANEL_INCHES = (7.0, 1.5)
_MAX_ROWS = 8  # of panels, before there is another column. The columns then stop at 4.


class Trace(NamedTuple):
    """One episode."""

    number: int
    recorded: np.ndarray
    """[steps, size]"""
    chunks: dict[int, np.ndarray]
    """[horizon, size], by the step of its observation."""


class ActionPlot:
    def __init__(self, path: Path, names: Sequence[str]) -> None:
        """Raises at once if the plot cannot be written."""
        require_extra("sim", "--plot", "matplotlib")
        self._path, self._names = OutputFile(path, (".png", ".svg", ".pdf")).path, names
        self.traces: list[Trace] = []

    def save(self) -> None:
        """The episodes are drawn end to end."""
        from matplotlib.collections import LineCollection
        from matplotlib.figure import Figure

        columns = min(math.ceil(len(self._names) / _MAX_ROWS), 4)
        rows = math.ceil(len(self._names) / columns)
        figure = Figure((_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows + 0.8), layout="constrained")
        starts = np.cumsum([0, *(len(trace.recorded) for trace in self.traces)])[:-1]
        placed = list(zip(starts, self.traces, strict=True))
        recorded = [(start, trace.recorded) for start, trace in placed]
        predicted = [(start + step, chunk) for start, trace in placed for step, chunk in trace.chunks.items()]
        for d, name in enumerate(self._names):
            axes = figure.add_subplot(rows, columns, d % rows * columns + d // rows + 1)
            for label, color, runs in (("recorded", "black", recorded), ("predicted", "tab:red", predicted)):
                lines = [np.column_stack([first + np.arange(len(run)), run[:, d]]) for first, run in runs]
                axes.add_collection(LineCollection(lines, colors=color, linewidths=0.9, label=label))
            axes.plot(
                *zip(*((first, run[0, d]) for first, run in predicted), strict=True), ".r", markersize=2
            )
            axes.set_title(terminal.plain(name), loc="left", fontsize=9, parse_math=False)
            axes.set_xticks(starts, [str(trace.number) for trace in self.traces], fontsize=8)
            axes.grid(axis="x")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=2)
        figure.supxlabel("Episode, marked at its first frame", fontsize=9)
        figure.savefig(content := io.BytesIO(), format=self._path.suffix[1:])
        write_atomically(self._path, content.getvalue())
