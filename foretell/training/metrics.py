"""Measures that several recipes report on their held-out data."""

from collections.abc import Sequence

from torch import Tensor


def accuracy(hits: Tensor, k: int | None = None) -> float:
    """Top-k accuracy, from bool [tokens, guesses]: whether each guess, likeliest first, is right."""
    return round(hits[:, :k].any(1).float().mean().item(), 4)


def word_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    """The Levenshtein distance: substitutions, deletions and insertions."""
    row = list(range(len(hypothesis) + 1))
    for word in reference:
        above, row = row, [row[0] + 1]
        for index, other in enumerate(hypothesis):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[-1] + 1))
    return row[-1]
