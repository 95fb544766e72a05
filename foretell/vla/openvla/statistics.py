"""Each data set's range of actions, which gives the bins their values."""

from typing import Any

import numpy as np

from foretell.api.control import MAX_VALUES
from foretell.api.errors import ModelError
from foretell.vla.actions import BINS, ActionSpace

# 256 edges on [-1, 1] have 255 centres between them, so the top two bins share one.
_CENTRES = -1 + (2 * np.arange(BINS).clip(max=BINS - 2) + 1) / (BINS - 1)
_HALF_OPEN = 0.5


def action_spaces(statistics: object, where: str) -> dict[str, ActionSpace]:
    """By `norm_key`."""
    if not statistics or not isinstance(statistics, dict):
        raise ModelError(f"{where} has no action statistics; a fine-tune's are in dataset_statistics.json")
    spaces = {}
    for key, entry in statistics.items():
        try:
            spaces[key] = _space(entry["action"])
        except KeyError as error:
            raise ModelError(f"the statistics {key!r} in {where} lack {error}") from error
        except (TypeError, ValueError) as error:
            raise ModelError(f"the statistics {key!r} in {where} are unusable: {error}") from error
    return spaces


def _space(action: dict[str, Any]) -> ActionSpace:
    low, high = (np.array(action[name], dtype=float) for name in ("q01", "q99"))
    mask = np.array(action.get("mask", np.ones(low.shape, bool)))
    if low.ndim != 1 or not 1 <= len(low) <= MAX_VALUES or not low.shape == high.shape == mask.shape:
        raise ValueError(f"q01, q99 and mask must be lists of one length, from 1 to {MAX_VALUES}")
    if not np.isin(mask, (0, 1)).all():
        raise ValueError("mask must hold only true and false")
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise ValueError("q01 and q99 must be finite")
    if (low > high).any():
        raise ValueError("q01 must not exceed q99")
    values = np.where(mask[:, None], low[:, None] + np.outer(high - low, (_CENTRES + 1) / 2), _CENTRES)
    grippers = tuple(np.flatnonzero(mask == 0).tolist())
    return ActionSpace(values, grippers, (_HALF_OPEN,) * len(grippers))
