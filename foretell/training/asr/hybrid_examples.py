"""Whisper's readings, recast as the fast decoder's targets."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from foretell.asr.hybrid.network import STRIDE, to_steps
from foretell.asr.hybrid.spelling import Role, Spelling
from foretell.training.cache import Example

NONE = -1

_SPOKEN, _JOINED, _MARKS = 16_384, 8, 6


class Piece(NamedTuple):
    """A spoken token, and the silent ones after it."""

    place: int
    """In the reading."""
    spoken: int
    """In lower case at the start of a sentence: the drafter restores the capital from the punctuation."""
    joined: int = NONE
    mark: int = NONE


def to_pieces(tokens: Sequence[int], spelling: Spelling) -> list[Piece]:
    pieces, before = list[Piece](), Role.STOP
    for place, token in enumerate(tokens):
        role = spelling.role(token)
        if role is Role.SPOKEN:
            lowered = before is Role.STOP and spelling.text(token) != " I"
            pieces.append(Piece(place, spelling.recased(token, False) if lowered else token))
        elif pieces and before < min(role, Role.MARK):
            pieces[-1] = (
                pieces[-1]._replace(joined=token) if role is Role.JOINED else pieces[-1]._replace(mark=token)
            )
        before = role
    return pieces


@dataclass(frozen=True)
class Choices:
    """The tokens that the decoder can name, commonest first."""

    spoken: list[int]
    joined: list[int]
    marks: list[int]

    @classmethod
    def count(cls, pieces: Sequence[Piece], spelling: Spelling) -> "Choices":
        def commonest(tokens: Iterable[int]) -> list[int]:
            return [token for token, _ in Counter(tokens).most_common() if token != NONE]

        # Whisper numbers its tokens by frequency, so the lowest numbers fill the room that the data leaves.
        spoken = commonest(piece.spoken for piece in pieces)
        letters = {character for token in spoken for character in spelling.text(token)} - set(".?!,:;'-")
        spoken += [token for token in range(spelling.end) if set(spelling.text(token)) <= letters]
        return cls(
            [*dict.fromkeys(spoken)][:_SPOKEN],
            commonest(piece.joined for piece in pieces)[:_JOINED],
            commonest(piece.mark for piece in pieces)[:_MARKS],
        )


class Batch(NamedTuple):
    """Utterances end to end."""

    steps: Tensor
    """[steps, width]"""
    onsets: Tensor
    """[pieces], in steps, with fractions."""
    hidden: Tensor
    """[pieces, width]: Whisper's last state, from which it chose the spoken token."""
    targets: Tensor
    """[pieces, 3]: places in the lists of `Choices`, or `NONE`. In the last two, 0 is no token."""


class Dataset:
    def __init__(self, examples: Sequence[Example], spelling: Spelling) -> None:
        cut = [(e, pieces) for e in examples if (pieces := to_pieces(e["tokens"][:-1].tolist(), spelling))]
        self.choices = choices = Choices.count([piece for _, pieces in cut for piece in pieces], spelling)
        spoken, joined, marks = (
            {token: index for index, token in enumerate(tokens)}
            for tokens in (choices.spoken, [NONE, *choices.joined], [NONE, *choices.marks])
        )

        def target(piece: Piece) -> tuple[int, int, int]:
            return spoken.get(piece.spoken, NONE), joined.get(piece.joined, NONE), marks.get(piece.mark, NONE)

        self._examples = [example for example, _ in cut]
        self._places = [torch.tensor([piece.place for piece in pieces]) for _, pieces in cut]
        self.targets = [torch.tensor([*map(target, pieces)]) for _, pieces in cut]

    def __len__(self) -> int:
        return len(self._examples)

    def batch(self, numbers: Sequence[int], device: torch.device, skip: int = 0) -> Batch:
        """Skipping a position moves the edges of the steps, which makes another example of each."""
        parts, length = [], 0
        for number in numbers:
            example, places = self._examples[number], self._places[number]
            steps = to_steps((example["audio"] * example["audio_scale"])[skip:])
            onsets = ((example["starts"][places] - skip) / STRIDE).clamp(0, len(steps) - 1) + length
            length += len(steps)
            hidden = example["hidden"][places] * example["hidden_scale"][places]
            parts.append(Batch(steps, onsets, hidden, self.targets[number]))
        return Batch(*(torch.cat(tensors).to(device) for tensors in zip(*parts, strict=True)))
