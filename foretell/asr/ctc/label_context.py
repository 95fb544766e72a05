"""Label context: a trained head on the frozen acoustic model, which predicts a block's labels all at once.

As in semi-autoregressive streaming recognition (arXiv:2309.10926), a small language model reads the labels of
earlier blocks, and its state conditions the whole of the next block. This differs from the paper in three
ways. The acoustic model is frozen, and the head corrects its logits. The language model also reads the
window's own greedy labels, so that each frame has a prediction for its own position. And a short search with
the same language model chooses the block's labels, where the paper takes them greedily.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.api.errors import ModelError
from foretell.asr.ctc.lm import LabelLM, LMState, Lstm
from foretell.asr.ctc.search import collapse
from foretell.asr.ctc.tokenizer import CtcTokenizer
from foretell.models.wav2vec2 import Adapters, BlockConfig, Wav2Vec2, Window
from foretell.models.weights import SHIPPED_FOLDER, Weights

KIND = "label-context"
SHIPPED = SHIPPED_FOLDER / "label-context-wav2vec2-base-960h.safetensors"

_WIDTH, _ACOUSTIC_WIDTH = 96, 32
_MIN_LOGPROB = -16.0  # log-probabilities are clamped to this before they are used as inputs
_OVERRIDE_MARGIN = 0.1  # by which a label that the search chose is lifted above the greedy one


class History(NamedTuple):
    """The state that an utterance's earlier blocks leave for the next."""

    lm_state: LMState
    last_label: int
    """The label of the frame before the block."""
    lookahead_logits: Tensor
    """[frames, labels]: the last window's look-ahead, which was an earlier view of this window's start."""


class LabelContextHead(nn.Module):
    """It runs on the CPU, in fp32. Its layers' names are those in the weight file."""

    FEATURES = _WIDTH

    def __init__(self, lm: LabelLM, width: int, blank: int) -> None:
        super().__init__()
        self.labels = labels = lm.lstm.out.out_features
        self.lm, self.blank = lm, blank
        self.acoustic = nn.Linear(width, _ACOUSTIC_WIDTH)
        self.first = nn.Linear(4 * labels + 4 + _ACOUSTIC_WIDTH, _WIDTH)
        self.mix = nn.ModuleList(nn.Conv1d(_WIDTH, _WIDTH, 5, padding="same", dilation=d) for d in (1, 2))
        self.last = nn.Linear(_WIDTH, labels + 4)
        self.dropout = nn.Dropout(0.15)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def initial_history(self) -> History:
        lm_state = self.lm.step(self.lm.initial_state(), self.lm.space)
        return History(lm_state, self.blank, torch.zeros(0, self.labels))

    def without_labels(self, history: History) -> History:
        """The history with its labels removed: an ablation that shows what they are worth."""
        return history._replace(lm_state=self.lm.initial_state(), last_label=self.blank)

    def next_history(self, history: History, window: Window, path: list[int]) -> History:
        """`path` is the label that was chosen for each frame of the window's block."""
        lm_state = reduce(self.lm.step, collapse(path, self.blank, history.last_label), history.lm_state)
        return History(lm_state, path[-1], window.logits[window.size :].cpu())

    def input_features(self, window: Window, history: History) -> Tensor:
        """[frames, 4 * labels + 4]: the inputs that do not depend on the head's weights."""
        acoustic = window.logits.cpu().log_softmax(1)
        path = acoustic.argmax(1)
        previous = torch.cat([torch.tensor([history.last_label]), path[:-1]])
        emits = (path != previous) & (path != self.blank)
        states = accumulate(path[emits].tolist(), self.lm.step, initial=history.lm_state)
        lm = torch.tensor([state.logprobs for state in states])[emits.cumsum(0) - emits.long()]
        lookahead = acoustic.clone()
        lookahead[: len(history.lookahead_logits)] = history.lookahead_logits.log_softmax(1)
        emitted_logprob = lm.gather(1, path[:, None])[:, 0].clamp_min(_MIN_LOGPROB) * emits / 4
        frame = torch.arange(len(path))
        flags = [emits.float(), emitted_logprob, (frame == 0).float(), (frame < window.size).float()]
        one_hot = functional.one_hot(previous, self.labels)
        return torch.cat([acoustic, lm, lookahead, one_hot, torch.stack(flags, dim=1)], dim=1)

    def forward(self, features: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """For [windows, frames, ...]: the corrected logits, and the inner features that LAIL's loss reads."""
        logprobs, rest = features[..., : 3 * self.labels], features[..., 3 * self.labels :]
        projected = self.acoustic(functional.layer_norm(hidden, hidden.shape[-1:]))
        inputs = [1 + logprobs.clamp_min(_MIN_LOGPROB) / 8, rest, self.dropout(projected)]
        x = functional.gelu(self.first(torch.cat(inputs, dim=-1)))
        for convolution in self.mix:
            x = x + self.dropout(functional.gelu(convolution(x.mT).mT))
        bias, gates = self.last(x).split([self.labels, 4], dim=-1)
        acoustic, lm, lookahead = logprobs.chunk(3, dim=-1)
        # The language model does not predict the blank, which gets the score of a typical label.
        lm = (lm.clamp_min(_MIN_LOGPROB) + 2).index_fill(-1, torch.tensor(self.blank), 0)
        acoustic_gate, lm_gate, lookahead_gate, repeat_gate = gates[..., None].unbind(-2)
        mixed = acoustic * (1 + acoustic_gate) + lm_gate * lm + lookahead_gate * lookahead
        return mixed + repeat_gate * rest[..., : self.labels] + bias, x


class BlockCorrector:
    """Applies the head to one utterance's windows in turn, and keeps the history between them."""

    def __init__(self, head: LabelContextHead, ablate_labels: bool = False) -> None:
        self._head, self._history, self._ablate_labels = head, head.initial_history(), ablate_labels

    def __call__(self, window: Window) -> Tensor:
        """[frames, labels]: logits in which each frame's best label is the one that the search chose."""
        head = self._head
        history = head.without_labels(self._history) if self._ablate_labels else self._history
        features = head.input_features(window, history)
        logits: Tensor = head(features[None], window.hidden[None].float().cpu())[0][0].log_softmax(1)
        path = head.lm.best_path(logits.numpy(), history.lm_state, history.last_label, head.blank)
        self._history = head.next_history(self._history, window, path[: window.size])
        chosen = torch.tensor(path)[:, None]
        lifted = logits.scatter(1, chosen, logits.amax(1, keepdim=True) + _OVERRIDE_MARGIN)
        return torch.where(chosen == logits.argmax(1, keepdim=True), logits, lifted)


@dataclass(frozen=True)
class LabelContextModel:
    """The contents of a file from `foretell train label-context`. The file calls `prefix_kv` "company"."""

    blocks: BlockConfig
    prefix_kv: Tensor
    adapters: Adapters
    head: LabelContextHead

    def tensors(self) -> dict[str, Tensor]:
        """The file's tensors. The encoder's become matrices, so that each vector gets its own int8 scale."""
        encoder, lm = {"company": self.prefix_kv, **self.adapters._asdict()}, self.head.lm
        return {
            **{name: tensor.flatten(0, -2) for name, tensor in encoder.items()},
            **self.head.state_dict(prefix="head."),
            **lm.lstm.state_dict(prefix="lstm."),
            "words": lm.words,
            "counts": lm.counts,
        }

    @classmethod
    def load(cls, weights: Weights, model: Wav2Vec2, tokenizer: CtcTokenizer) -> "LabelContextModel":
        config, backend, tensors = model.config, model.backend, weights.tensors
        lstm = Lstm(model.vocab_size)
        try:
            lstm.load_state_dict({name: tensors[f"lstm.{name}"] for name in lstm.state_dict()})
            lm = LabelLM(lstm, tensors["words"], tensors["counts"], tokenizer.space)
            head = LabelContextHead(lm, config.hidden_size, tokenizer.blank)
            head.load_state_dict({name: tensors[f"head.{name}"] for name in head.state_dict()})
            prefix_kv = torch.unflatten(tensors["company"], 0, (config.num_layers, 2, config.num_heads, -1))
            adapters = (
                backend.place(torch.unflatten(tensors[name], 0, (config.num_layers, -1)))
                for name in Adapters._fields
            )
            return cls(
                BlockConfig(**weights.settings),
                prefix_kv.to(backend.device, backend.cache_dtype),
                Adapters(*adapters),
                head.eval().requires_grad_(False),
            )
        except (KeyError, RuntimeError, TypeError) as error:
            raise ModelError(f"the label-context file does not hold its whole network: {error}") from error
