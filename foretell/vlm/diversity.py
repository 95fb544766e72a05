"""Keeping a diverse share of a picture's tokens: the first stage of ToDRE (arXiv:2505.18757).

ToDRE starts from the token that the class token attends to most. SigLIP has none, so this starts from the
token nearest to the mean. Its second stage, which drops visual tokens in the decoder's last layers, is
left out.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize


def keep_diverse(tiles: Sequence[Tensor], share: float) -> list[Tensor]:
    """Each tile's kept rows, in order. They are chosen over the whole picture: a tile may have none."""
    directions = normalize(torch.cat(list(tiles)).float()).cpu()
    similarities = directions @ directions.T
    likeness = torch.zeros(len(directions))  # to the kept tokens, summed; infinite for those themselves
    token = int(similarities.sum(1).argmax())
    for _ in range(math.ceil(share * len(directions))):
        likeness += similarities[token]
        likeness[token] = torch.inf
        token = int(likeness.argmin())
    masks = torch.split(likeness.isinf().to(tiles[0].device), [len(tile) for tile in tiles])
    return [tile[mask] for tile, mask in zip(tiles, masks, strict=True)]
