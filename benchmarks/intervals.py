"""Bootstrap intervals over clips or pictures."""

from collections.abc import Sequence

import numpy as np

Counts = Sequence[tuple[float, float]]
"""Each input's numerator and denominator, such as errors and words."""


def _draws(counts: Counts) -> np.ndarray:
    """The pooled ratio, and then that of each resampling. Counts of one length are resampled alike."""
    table = np.array(counts, dtype=float)
    picks = np.random.default_rng(0).integers(len(table), size=(2000, len(table)))
    sums = table[np.vstack([np.arange(len(table)), picks])].sum(1)
    return sums[:, 0] / np.maximum(sums[:, 1], 1e-9)


def _show(draws: np.ndarray, style: str) -> str:
    low, high = np.percentile(draws[1:], [2.5, 97.5])
    return f"{draws[0]:{style}} ({low:{style}} to {high:{style}})"


def ratio(counts: Counts, scale: float = 1) -> str:
    return _show(scale * _draws(counts), ".2f")


def difference(counts: Counts, baseline: Counts) -> str:
    """In points of a percentage."""
    return _show(100 * (_draws(counts) - _draws(baseline)), "+.2f")


def change(counts: Counts, baseline: Counts) -> str:
    """In percent of the baseline."""
    return _show(100 * (_draws(counts) / np.maximum(_draws(baseline), 1e-9) - 1), "+.1f")
