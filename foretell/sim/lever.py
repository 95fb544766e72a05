"""How the expert turns a faucet.

Meta-World's own pushes above the handle, out of the zone in which it pushes, and so lifts and comes back over
and over. A learner that acts two steps late then flies over the handle. This push is one smooth arc.
"""

import numpy as np

# Metres.
SINK = 0.03
"""How much lower Meta-World's expert, which still brings the hand down, is told that the handle is."""
_LOW, _NEAR = 0.04, 0.09
_AHEAD, _INWARD = 0.04, 0.03

_GAIN = 25.0  # as in Meta-World's experts


def push(hand: np.ndarray, handle: np.ndarray, pivot: np.ndarray, *, clockwise: bool) -> np.ndarray | None:
    """The action, if the hand is down behind the handle."""
    outward = (handle - pivot) * (1, 1, 0)
    outward /= np.linalg.norm(outward)
    ahead, offset = np.cross(outward, (0, 0, 1 if clockwise else -1)), hand - handle
    if offset[2] >= _LOW or np.linalg.norm(offset[:2]) >= _NEAR or offset @ ahead >= 0:
        return None
    move = _GAIN * (_AHEAD * ahead - _INWARD * outward - offset)
    return np.append(move.clip(-1, 1), 1.0)
