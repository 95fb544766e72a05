"""Acoustic similarity groups, for Principled Coarse-Graining. `Backend.accept_groups` accepts by them.

Each code seeds a group: the codes of its slot whose embeddings have a cosine above a threshold with its own.
Unlike in the paper, each slot's mean is taken from its embeddings first, and each slot has its own threshold.
"""

import hashlib
import logging
from collections.abc import Sequence

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor
from torch.nn.functional import normalize, pad

from foretell.api.errors import OptionError
from foretell.kernels import GroupTable
from foretell.media.output import write_atomically
from foretell.models.weights import cache_folder
from foretell.tts.model import SpeechModel

logger = logging.getLogger(__name__)

_SPREAD = 8.0  # from the first slot's size to the last's
_BLOCK = 512  # seeds at a time: 128 MB of cosines for 65,536 codes


def directions(model: SpeechModel) -> Tensor:
    """[slots, size, width], of unit length."""
    codes = model.embeddings()[1:].view(model.layout.slots, model.layout.size, -1)
    return normalize(codes - codes.mean(1, keepdim=True), dim=2)


def thresholds_for(vectors: Tensor, typical: float) -> list[float]:
    """For each slot, the threshold that gives its groups a mean size, judged from one block of seeds.

    `typical` is the sizes' geometric mean. They grow from slot to slot, as the codes get finer.
    """
    steps = torch.linspace(-0.5, 0.5, len(vectors)) * (len(vectors) > 1 and typical > 1)
    thresholds, sizes = [], (typical * _SPREAD**steps).tolist()
    for codes, size in zip(vectors, sizes, strict=True):
        seeds = codes[:: max(len(codes) // _BLOCK, 1)]
        cosines = (seeds @ codes.T).flatten()
        cut = cosines.topk(min(round(size * len(seeds)) + 1, len(cosines))).values[-1]
        thresholds.append(round(cut.item(), 4) if size > 1 else 1.0)
    return thresholds


def build(vectors: Tensor, thresholds: Sequence[float]) -> tuple[Tensor, Tensor]:
    """`GroupTable`'s offsets and members. Group `k` is seeded by token `k + 1`, and always holds it."""
    sizes, members = [], []
    for slot, (codes, threshold) in enumerate(zip(vectors, thresholds, strict=True)):
        for first in range(0, len(codes), _BLOCK):
            near = codes[first : first + _BLOCK] @ codes.T > threshold
            near.diagonal(first).fill_(True)
            sizes.append(near.sum(1))
            members.append(near.nonzero()[:, 1].int() + 1 + slot * len(codes))
    return pad(torch.cat(sizes).cumsum(0), (1, 0)), torch.cat(members)


def load_groups(model: SpeechModel, thresholds: Sequence[float]) -> GroupTable:
    """Built once for each model and thresholds, and then read from the user's cache."""
    vectors, device = directions(model), model.backend.device
    digest = hashlib.sha256(repr((vectors.shape, [*thresholds])).encode())
    digest.update(vectors[:, :, ::16].numpy().tobytes())
    path = cache_folder() / "groups" / f"{digest.hexdigest()[:32]}.safetensors"
    try:
        stored = load_file(path)
    except (OSError, SafetensorError):
        stored = dict(zip(("offsets", "members"), build(vectors.to(device), thresholds), strict=True))
        try:
            write_atomically(path, save(stored))
        except OptionError as error:
            logger.warning("The groups cannot be cached, so each start builds them: %s", error)
    return GroupTable(stored["offsets"], stored["members"].to(device), model.vocabulary)
