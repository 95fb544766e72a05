"""Acoustic similarity groups, for Principled Coarse-Graining. `Backend.accept_groups` accepts by them.

Each code is the center of one group: the codes of its codebook whose cosine similarity to it is above a
threshold. Unlike in the paper, each codebook's embeddings are centered first, and each has its own threshold.
"""

import hashlib
import logging
from collections.abc import Sequence

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import normalize, pad

from foretell.api.errors import OptionError
from foretell.kernels import GroupTable
from foretell.models.hub_cache import cache_folder
from foretell.models.weights import save_tensors
from foretell.tts.model import SpeechModel

logger = logging.getLogger(__name__)

_SIZE_RATIO = 8.0  # of the last codebook's groups to the first's
_BLOCK = 512  # groups at a time: 128 MB of cosines for 65,536 codes


def code_embeddings(model: SpeechModel) -> Tensor:
    """[codebooks, codebook size, width], centered and of unit length."""
    codes = model.embeddings()[1:].view(model.layout.num_codebooks, model.layout.codebook_size, -1)
    return normalize(codes - codes.mean(1, keepdim=True), dim=2)


def find_thresholds(embeddings: Tensor, group_size: float) -> list[float]:
    """For each codebook, the threshold that gives its groups a chosen mean size, estimated from a sample.

    The sizes grow from codebook to codebook, as the codes get finer. `group_size` is their geometric mean.
    """
    exponents = torch.linspace(-0.5, 0.5, len(embeddings)) * (len(embeddings) > 1 and group_size > 1)
    thresholds, sizes = [], (group_size * _SIZE_RATIO**exponents).tolist()
    for codes, size in zip(embeddings, sizes, strict=True):
        centers = codes[:: max(len(codes) // _BLOCK, 1)]
        cosines = (centers @ codes.T).flatten()
        cutoff = cosines.topk(min(round(size * len(centers)) + 1, len(cosines))).values[-1]
        thresholds.append(round(cutoff.item(), 4) if size > 1 else 1.0)
    return thresholds


def build_groups(embeddings: Tensor, thresholds: Sequence[float]) -> tuple[Tensor, Tensor]:
    """`GroupTable`'s offsets and members. Group `k` is centered on token `k + 1`, and always holds it."""
    sizes, members = [], []
    for codebook, (codes, threshold) in enumerate(zip(embeddings, thresholds, strict=True)):
        for start in range(0, len(codes), _BLOCK):
            similar = codes[start : start + _BLOCK] @ codes.T > threshold
            similar.diagonal(start).fill_(True)
            sizes.append(similar.sum(1))
            members.append(similar.nonzero()[:, 1].int() + 1 + codebook * len(codes))
    return pad(torch.cat(sizes).cumsum(0), (1, 0)), torch.cat(members)


def load_groups(model: SpeechModel, thresholds: Sequence[float]) -> GroupTable:
    """The table is built once for each model and thresholds, and then read from the user's cache."""
    embeddings, device = code_embeddings(model), model.backend.device
    key = repr((embeddings.shape, [*thresholds])).encode() + embeddings[:, :, ::16].numpy().tobytes()
    path = cache_folder() / "groups" / f"{hashlib.sha256(key).hexdigest()[:32]}.safetensors"
    try:
        table = load_file(path)
    except (OSError, SafetensorError):
        offsets, members = build_groups(embeddings.to(device), thresholds)
        table = {"offsets": offsets, "members": members}
        try:
            save_tensors(path, table)
        except OptionError as error:
            logger.warning("The groups cannot be cached, so each start builds them: %s", error)
    return GroupTable(table["offsets"], table["members"].to(device), model.vocab_size)
