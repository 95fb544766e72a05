"""Cached answers, as the student takes them."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from foretell.training.cache import Example

_SHARPNESS = 2.0  # between the target's distribution, which says more, and its top token, which must be hit
_COMMON = 3e-6  # the chance, before any is seen, of the tokenizer's first token; it numbers common ones first


class Lesson(NamedTuple):
    """One prompt and its answer. Row `t` pairs the features at position `t` with the token after it."""

    features: Tensor
    """[rows, taps * width], each tap normalised."""
    tokens: Tensor
    tiles: dict[int, int]
    attention: Tensor
    likeliest: Tensor
    """[answer, k]: the target's top tokens at each of the last rows."""
    chances: Tensor

    def to(self, device: torch.device) -> "Lesson":
        return Lesson(*(part.to(device) if isinstance(part, Tensor) else part for part in self))  # type: ignore[arg-type]


class Dataset:
    def __init__(self, pictures: Sequence[Sequence[Example]], placeholder: int) -> None:
        self._answers = [(answers[0], answer) for answers in pictures for answer in answers]
        self._placeholder = placeholder

    def __len__(self) -> int:
        return len(self._answers)

    def __getitem__(self, number: int) -> Lesson:
        first, answer = self._answers[number]
        shared = first["features"][: int(answer["shared"])] * first["scales"]
        tiles, row = {}, 0
        for token, run in groupby(answer["tokens"].tolist()[: -len(answer["logits"])]):
            length = len(list(run))
            if token == self._placeholder:
                tiles[row] = length
            row += length
        return Lesson(
            torch.cat([shared, answer["features"] * answer["scales"]]),
            answer["tokens"][1:].long(),
            tiles,
            answer["attention"],
            answer["likeliest"].long(),
            (answer["logits"].float() * _SHARPNESS).softmax(-1),
        )

    @property
    def tokens(self) -> int:
        return sum(len(answer["logits"]) for _, answer in self._answers)

    def likeliest(self, whole: int) -> Tensor:
        """All tokens, from the one to which the target gave the most probability."""
        mass = _COMMON * self.tokens / (1 + torch.arange(whole) / 1000)
        for _, answer in self._answers:
            mass.index_add_(0, answer["likeliest"].flatten(), answer["logits"].float().softmax(-1).flatten())
        return mass.argsort(descending=True, stable=True)

    def moments(self, count: int) -> tuple[Tensor, Tensor]:
        """The mean and deviation of each column of the features, over about `count` answers."""
        lessons = (self[number] for number in range(0, len(self), max(len(self) // count, 1)))
        rows = torch.cat([lesson.features[-len(lesson.chances) - 1 :] for lesson in lessons])
        return rows.mean(0), rows.std(0).clamp_min(1e-3)
