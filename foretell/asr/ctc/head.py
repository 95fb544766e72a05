"""Label context: a trained head on the frozen acoustic model, which predicts a block's labels all at once.

As in semi-autoregressive streaming recognition (arXiv:2309.10926), a small language model reads the labels of
earlier blocks, and its state conditions the whole of the next block. There the acoustic model is trained
with it. Here that model is frozen and the head corrects its logits; the language model also reads on through
the window's greedy labels, so that each frame is told what would be likely at its own place; and a short
search with the same language model, not a greedy rule, settles the block's labels.
"""

from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.asr.ctc.language import Context, LanguageModel
from foretell.asr.ctc.search import collapse
from foretell.models.wav2vec2 import Window

_WIDE, _ACOUSTIC = 96, 32
_FLOOR = -16.0  # of a log-probability as an input


class History(NamedTuple):
    """What the earlier blocks left."""

    context: Context
    last: int
    """The label of the frame before the block."""
    foreseen: Tensor
    """[frames, labels]: the last window's look-ahead, which was an earlier view of this window's start."""


class LabelContext(nn.Module):
    """It runs on the CPU, in fp32."""

    FEATURES = _WIDE

    def __init__(self, language: LanguageModel, width: int, blank: int) -> None:
        super().__init__()
        self.labels = labels = language.lstm.out.out_features
        self.language, self.blank = language, blank
        self.acoustic = nn.Linear(width, _ACOUSTIC)
        self.first = nn.Linear(4 * labels + 4 + _ACOUSTIC, _WIDE)
        self.mix = nn.ModuleList(nn.Conv1d(_WIDE, _WIDE, 5, padding="same", dilation=d) for d in (1, 2))
        self.last = nn.Linear(_WIDE, labels + 4)
        self.drop = nn.Dropout(0.15)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def begin(self) -> History:
        context = self.language.read(self.language.unknown(), self.language.space)
        return History(context, self.blank, torch.zeros(0, self.labels))

    def blanked(self, history: History) -> History:
        """Without the earlier labels: the control that shows what they are worth."""
        return history._replace(context=self.language.unknown(), last=self.blank)

    def advance(self, history: History, window: Window, path: list[int]) -> History:
        """`path` is the label that was chosen for each frame of the window's block."""
        context = reduce(self.language.read, collapse(path, self.blank, history.last), history.context)
        return History(context, path[-1], window.logits[window.size :].cpu())

    def describe(self, window: Window, history: History) -> Tensor:
        """[frames, 4 * labels + 4]: the inputs that training does not change."""
        heard = window.logits.cpu().log_softmax(1)
        path = heard.argmax(1)
        before = torch.cat([torch.tensor([history.last]), path[:-1]])
        new = (path != before) & (path != self.blank)
        contexts = accumulate(path[new].tolist(), self.language.read, initial=history.context)
        expected = torch.tensor([context.expected for context in contexts])[new.cumsum(0) - new.long()]
        foreseen = heard.clone()
        foreseen[: len(history.foreseen)] = history.foreseen.log_softmax(1)
        surprise = expected.gather(1, path[:, None])[:, 0].clamp_min(_FLOOR) * new / 4
        place = torch.arange(len(path))
        flags = torch.stack(
            [new.float(), surprise, (place == 0).float(), (place < window.size).float()], dim=1
        )
        return torch.cat([heard, expected, foreseen, functional.one_hot(before, self.labels), flags], dim=1)

    def forward(self, described: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """For [windows, frames, ...]: logits, and the inner features that LAIL's loss reads."""
        logprobs, rest = described[..., : 3 * self.labels], described[..., 3 * self.labels :]
        acoustic = self.acoustic(functional.layer_norm(hidden, hidden.shape[-1:]))
        inputs = [1 + logprobs.clamp_min(_FLOOR) / 8, rest, self.drop(acoustic)]
        x = functional.gelu(self.first(torch.cat(inputs, dim=-1)))
        for convolution in self.mix:
            x = x + self.drop(functional.gelu(convolution(x.mT).mT))
        shift, gains = self.last(x).split([self.labels, 4], dim=-1)
        heard, expected, foreseen = logprobs.chunk(3, dim=-1)
        # The language model has no view on the blank, which gets that of a typical label.
        expected = (expected.clamp_min(_FLOOR) + 2).index_fill(-1, torch.tensor(self.blank), 0)
        sharpness, trust, hindsight, repeat = gains[..., None].unbind(-2)
        mixed = heard * (1 + sharpness) + trust * expected + hindsight * foreseen
        return mixed + repeat * rest[..., : self.labels] + shift, x
