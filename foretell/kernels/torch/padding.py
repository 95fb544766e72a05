"""Padded batches, in which an encoder's attention or convolution serves all its inputs in one launch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from foretell.kernels.batch import upload


class Padding:
    """Converts between sequences that are packed end to end, and a batch that is padded on the right."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        sizes, columns = np.array(lengths)[:, None], np.arange(max(lengths))
        # A sequence is padded with its own last row, so that another's NaN can never reach it.
        self._sources = upload((sizes.cumsum(0) - sizes + np.minimum(columns, sizes - 1)).ravel(), device)
        self._real_rows = upload(np.flatnonzero(columns < sizes), device)
        self.mask = torch.from_numpy(columns >= sizes).to(device, non_blocking=True)
        """bool [sequences, longest]: true in the padding."""

    def pad(self, x: Tensor) -> Tensor:
        """From [rows, ...] to [sequences, longest, ...]."""
        return torch.unflatten(x.index_select(0, self._sources), 0, self.mask.shape)

    def pack(self, x: Tensor) -> Tensor:
        """From [sequences, longest, ...] to [rows, ...]."""
        return x.flatten(0, 1).index_select(0, self._real_rows)
