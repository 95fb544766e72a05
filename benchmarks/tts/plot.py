"""Speed against word errors, over the groups' threshold."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

Point = tuple[float, float]
"""Speed-up, and WER in percent."""


def draw(path: Path, sweep: Mapping[str, Point], others: Mapping[str, Point]) -> None:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*sweep.values(), strict=True), "o-", label="groups: typical size (thresholds)")
    for label, point in sweep.items():
        axes.annotate(label, point, (5, -12), textcoords="offset points", fontsize=8)
    for (label, point), marker in zip(others.items(), "sD^", strict=False):
        axes.plot(*point, marker, label=label)
    axes.set(xlabel="Decoding speed, against plain sampling", ylabel="Word errors, %", ylim=(0, None))
    axes.margins(x=0.1)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)
