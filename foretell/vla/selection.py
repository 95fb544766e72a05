"""Which visual tokens to keep, by FlashVLA's information contribution score (arXiv:2505.21200).

The paper scores the tokens after the decoder's second layer. This scores them before the first, so that no
layer reads a token that is dropped.
"""

import math

import torch
from torch import Tensor

_RANK_FLOOR = 0.01  # of the largest singular value


def keep_informative(tokens: Tensor, share: float) -> Tensor:
    """That share of [tokens, width], in their own order."""
    left, values, _ = torch.linalg.svd(tokens.float(), full_matrices=False)
    scores = left.abs() @ (values * (values >= _RANK_FLOOR * values[0]))
    return tokens[scores.topk(math.ceil(share * len(tokens))).indices.sort().values]
