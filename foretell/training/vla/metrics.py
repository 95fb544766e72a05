"""The errors of a policy's chunks against the recorded ones."""

import numpy as np
from torch import Tensor

from foretell.training.run import Result
from foretell.training.vla.dataset import Dataset
from foretell.vla.policy import ActionSpace


def relative_error(dataset: Dataset, space: ActionSpace, rows: list[int], tokens: Tensor) -> float:
    """The mean error of these rows' predicted tokens, as a share of each value's range.

    It has no units, so it chooses the best weights.
    """
    widths = np.ptp(dataset.actions, axis=(0, 1))
    errors = _errors(dataset, rows, _decode(dataset, space, rows, tokens))
    return float(np.mean(errors / np.where(widths, widths, 1)))


def report(dataset: Dataset, space: ActionSpace, rows: list[int], tokens: Tensor) -> Result:
    """The errors of these rows' predicted tokens, beside those of repeating the last recorded action."""
    previous, error = dataset.previous[rows], relative_error(dataset, space, rows, tokens)
    result: Result = {"held_out_moments": len(rows), "error": round(error, 4)}
    if (known := ~np.isnan(previous[:, 0])).any():
        compared = np.array(rows)[known].tolist()
        guesses = _decode(dataset, space, rows, tokens)[known], previous[known, None]
        own, baseline = (float(_errors(dataset, compared, guess).mean()) for guess in guesses)
        result |= {"chunk_error": float(f"{own:.4g}"), "baseline_chunk_error": float(f"{baseline:.4g}")}
        result["chunk_ratio"] = round(own / baseline, 3) if baseline else None
    return result


def _decode(dataset: Dataset, space: ActionSpace, rows: list[int], tokens: Tensor) -> np.ndarray:
    offsets = space.decode(tokens.cpu().numpy()).reshape(len(rows), -1, space.size)
    return np.asarray(offsets + space.origin(dataset.states[rows])[:, None])


def _errors(dataset: Dataset, rows: list[int], chunks: np.ndarray) -> np.ndarray:
    """[size]: the mean absolute errors, over the steps before each episode's end."""
    recorded = np.arange(dataset.actions.shape[1]) < dataset.lengths[rows, None]
    return np.asarray(np.abs(chunks - dataset.actions[rows])[recorded].mean(0))
