"""Whisper's readings, recast word by word as the fast decoder's targets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from foretell.asr.hybrid.network import STRIDE, to_steps
from foretell.asr.hybrid.spelling import Spelling
from foretell.training.cache import Example

NONE = -1

_FIRSTS, _SECONDS, _MARKS = 12_288, 1_024, 6


class Word(NamedTuple):
    index: int
    """Of its first token in the reading."""
    first: int
    """In lower case at the start of a sentence: the drafter restores the capital from the punctuation."""
    second: int
    mark: int


def to_words(tokens: Sequence[int], spelling: Spelling) -> list[Word]:
    starts = [index for index, token in enumerate(tokens) if spelling.starts_word(token)]
    words = []
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=False):
        first, *rest = tokens[start:end]
        if (start == 0 or spelling.ends_sentence(tokens[start - 1])) and spelling.text(first) != " I":
            first = spelling.recased(first, False)
        mark = rest.pop() if rest and spelling.is_mark(rest[-1]) else NONE
        words.append(Word(start, first, rest[0] if rest else NONE, mark))
    return words


@dataclass(frozen=True)
class Choices:
    """The tokens that the decoder can name, commonest first."""

    firsts: list[int]
    seconds: list[int]
    marks: list[int]

    @classmethod
    def count(cls, words: Sequence[Word], spelling: Spelling) -> "Choices":
        def commonest(tokens: list[int]) -> list[int]:
            return [token for token, _ in Counter(tokens).most_common() if token != NONE]

        # Whisper numbers its tokens by frequency, so the lowest numbers fill the room that the data leaves.
        firsts = commonest([word.first for word in words])
        letters = {character for token in firsts for character in spelling.text(token)}
        firsts += [
            t for t in range(spelling.end) if spelling.starts_word(t) and set(spelling.text(t)) <= letters
        ]
        seconds = commonest([word.second for word in words]) or [0]
        marks = commonest([word.mark for word in words])
        return cls([*dict.fromkeys(firsts)][:_FIRSTS], seconds[:_SECONDS], marks[:_MARKS])


class Batch(NamedTuple):
    """Utterances end to end."""

    steps: Tensor
    """[steps, width]"""
    onsets: Tensor
    """[words], in steps, with fractions."""
    ends: Tensor
    hidden: Tensor
    """[words, width]: Whisper's last state, from which it chose the word."""
    targets: Tensor
    """[words, 4]: indices into `Choices` (`NONE` for other tokens), then whether there is a second token."""


class Dataset:
    def __init__(self, examples: Sequence[Example], spelling: Spelling) -> None:
        worded = [(e, words) for e in examples if (words := to_words(e["tokens"][:-1].tolist(), spelling))]
        self.choices = choices = Choices.count([word for _, words in worded for word in words], spelling)
        firsts, seconds, marks = (
            {token: index for index, token in enumerate(tokens)}
            for tokens in (choices.firsts, choices.seconds, [NONE, *choices.marks])
        )
        self._examples = [example for example, _ in worded]
        self._indices = [torch.tensor([word.index for word in words]) for _, words in worded]
        self.targets = [
            torch.tensor(
                [
                    (
                        firsts.get(w.first, NONE),
                        seconds.get(w.second, NONE),
                        marks.get(w.mark, NONE),
                        w.second != NONE,
                    )
                    for w in words
                ]
            )
            for _, words in worded
        ]

    def __len__(self) -> int:
        return len(self._examples)

    def batch(self, numbers: Sequence[int], device: torch.device, skip: int = 0) -> Batch:
        """Skipping a position moves the edges of the steps, which makes another example of each."""
        parts, length = [], 0
        for number in numbers:
            example, indices = self._examples[number], self._indices[number]
            steps = to_steps((example["audio"] * example["audio_scale"])[skip:])
            onsets = (example["starts"][indices] - skip).clamp_min(0) / STRIDE + length
            length += len(steps)
            ends = torch.cat([onsets[1:], torch.tensor([length])])
            hidden = example["hidden"][indices] * example["hidden_scale"][indices]
            parts.append(Batch(steps, onsets, ends, hidden, self.targets[number]))
        return Batch(*(torch.cat(tensors).to(device) for tensors in zip(*parts, strict=True)))
