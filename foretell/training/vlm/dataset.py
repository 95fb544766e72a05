"""The drafter's training data: the target's answers about each image, with its features and top logits."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from foretell.training.data import Tensors

_SHARPNESS = 2.0  # scales the logits: the distribution teaches more, but only its top token is accepted
_PRIOR = 3e-6  # the prior probability of token 0. It falls with the id, since common tokens have low ids.
_ZIPF = 0.04  # a rare token's probability, times its rank


class TrainingExample(NamedTuple):
    """One prompt and its answer. Row `t` pairs the features at position `t` with the token after it."""

    features: Tensor
    """[rows, tapped layers * width], each layer normalized."""
    tokens: Tensor
    tiles: dict[int, int]
    """The first row and the length of each image tile."""
    attention: Tensor
    top_tokens: Tensor
    """[answer length, k]: the target's likeliest tokens at each of the last rows."""
    top_probs: Tensor

    @property
    def answer_length(self) -> int:
        return len(self.top_probs)


class Dataset:
    def __init__(self, images: Sequence[Sequence[Tensors]], image_token: int, device: torch.device) -> None:
        self._answers = [(answers[0], answer) for answers in images for answer in answers]
        self._image_token, self._device = image_token, device
        self.num_tokens = sum(len(answer["logits"]) for _, answer in self._answers)

    def __len__(self) -> int:
        return len(self._answers)

    def __getitem__(self, index: int) -> TrainingExample:
        first, answer = self._answers[index]
        prefix = first["features"][: int(answer["shared"])] * first["scales"]
        tiles, row, device = {}, 0, self._device
        for token, repeats in groupby(answer["tokens"].tolist()[: -len(answer["logits"])]):
            length = len(list(repeats))
            if token == self._image_token:
                tiles[row] = length
            row += length
        return TrainingExample(
            torch.cat([prefix, answer["features"] * answer["scales"]]).to(device),
            answer["tokens"][1:].long().to(device),
            tiles,
            answer["attention"].to(device),
            answer["likeliest"].long().to(device),
            (answer["logits"].float() * _SHARPNESS).softmax(-1).to(device),
        )

    def ranked_tokens(self, vocab_size: int, earlier: Tensor | None = None) -> Tensor:
        """The whole vocabulary, ordered by the total probability that the target gave to each token.

        `earlier` is such an order from other answers. It counts as much as these, by Zipf's law.
        """
        mass = _PRIOR * self.num_tokens / (1 + torch.arange(vocab_size) / 1000)
        if earlier is not None:
            mass[earlier] += _ZIPF * self.num_tokens / (1 + torch.arange(len(earlier)))
        for _, answer in self._answers:
            mass.index_add_(0, answer["likeliest"].flatten(), answer["logits"].float().softmax(-1).flatten())
        return mass.argsort(descending=True, stable=True)

    def feature_statistics(self, count: int) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of each feature, over about `count` answers. On the CPU."""
        examples = (self[index] for index in range(0, len(self), max(len(self) // count, 1)))
        rows = torch.cat([example.features[-example.answer_length - 1 :].cpu() for example in examples])
        return rows.mean(0), rows.std(0).clamp_min(1e-3)
