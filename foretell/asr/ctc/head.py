"""Label context: a trained head on the frozen acoustic model, which predicts a block's labels all at once.

As in semi-autoregressive streaming recognition (arXiv:2309.10926), a small language model reads the labels of
earlier blocks, and its state conditions the whole of the next block. There the acoustic model is trained
with it. Here that model is frozen and the head corrects its logits; and the language model also reads on
through the window's greedy labels, so that each frame is told what would be likely at its own place.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.asr.ctc.search import collapse
from foretell.models.wav2vec2.blocks import Window

_STATE, _WIDE, _ACOUSTIC = 256, 96, 32
_FLOOR = -16.0  # of a log-probability as an input


class History(NamedTuple):
    """What the earlier blocks left."""

    state: Tensor
    """[2, _STATE]: the language model's, after their labels. Zero means that nothing is known."""
    last: int
    """The label of the frame before the block."""
    foreseen: Tensor
    """[frames, labels]: the last window's look-ahead, which was an earlier view of this window's start."""


class LanguageModel(nn.Module):
    def __init__(self, labels: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(labels, 32)
        self.lstm = nn.LSTM(32, _STATE, batch_first=True)
        self.out = nn.Linear(_STATE, labels)

    def read(self, labels: list[int], state: Tensor) -> tuple[Tensor, Tensor]:
        """The output before each label and after the last, and the state at the end."""
        if not labels:
            return state[:1], state
        embedded = self.embed(torch.tensor(labels))
        outputs, (hidden, cell) = self.lstm(embedded, (state[:1], state[1:]))
        return torch.cat([state[:1], outputs]), torch.cat([hidden, cell])


class LabelContext(nn.Module):
    """It runs on the CPU, in fp32."""

    def __init__(self, labels: int, width: int, blank: int, space: int) -> None:
        super().__init__()
        self.labels, self.blank, self._space = labels, blank, space
        self.language = LanguageModel(labels)
        self.acoustic = nn.Linear(width, _ACOUSTIC)
        self.first = nn.Linear(4 * labels + 4 + _ACOUSTIC, _WIDE)
        self.mix = nn.ModuleList(nn.Conv1d(_WIDE, _WIDE, 5, padding="same", dilation=d) for d in (1, 2))
        self.last = nn.Linear(_WIDE, labels + 4)
        self.drop = nn.Dropout(0.15)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def begin(self) -> History:
        _, state = self.language.read([self._space], torch.zeros(2, _STATE))
        return History(state, self.blank, torch.zeros(0, self.labels))

    def blanked(self, history: History) -> History:
        """Without the earlier labels: the control that shows what they are worth."""
        return history._replace(state=torch.zeros_like(history.state), last=self.blank)

    def advance(self, history: History, window: Window, path: list[int]) -> History:
        """`path` is the label that was chosen for each frame of the window's block."""
        _, state = self.language.read(collapse(path, self.blank, history.last), history.state)
        return History(state, path[-1], window.logits[window.size :].cpu())

    def describe(self, window: Window, history: History) -> Tensor:
        """[frames, 4 * labels + 4]: the inputs that training does not change."""
        heard = window.logits.cpu().log_softmax(1)
        path = heard.argmax(1)
        before = torch.cat([torch.tensor([history.last]), path[:-1]])
        new = (path != before) & (path != self.blank)
        outputs, _ = self.language.read(path[new].tolist(), history.state)
        expected = self.language.out(outputs).log_softmax(1)[new.cumsum(0) - new.long()]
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
