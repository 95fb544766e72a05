"""One live utterance's frames, block by block."""

from collections.abc import Generator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from foretell.asr.ctc.head import LabelContext
from foretell.asr.recordings import read_samples
from foretell.models.wav2vec2 import BlockConfig, BlockEncoder, Wav2Vec2, Window, compute_prefix_kv

BLOCKS = BlockConfig(size=16, ahead=18, behind=192)
"""0.32 s, 0.36 s and 3.84 s."""

# One sentence, spoken by Piper's en_US-ljspeech-medium, a voice trained on public-domain recordings.
_COMPANY = Path(__file__).with_name("company.ogg")
_EVERY = 10  # one frame of it in so many is kept; more does harm
_LEAD = 0.1  # of a label that the language model preferred, over the one that it displaced


def company(model: Wav2Vec2) -> Tensor:
    """Keys and values of some unrelated speech, for every window to attend to besides its own past.

    The model was trained on long utterances. Its attention spends part of its weight on distant speech, and
    it mishears when there is none: in a window's case, all the time at first and always to the right.
    """
    return compute_prefix_kv(model, read_samples(_COMPANY), _EVERY)


class Corrector:
    """The label-context head's side of one utterance."""

    def __init__(self, head: LabelContext, blank_history: bool = False) -> None:
        self._head, self._history, self._blank_history = head, head.begin(), blank_history

    def __call__(self, window: Window) -> Tensor:
        """Logits in which each frame's likeliest label is the one that was settled on."""
        head = self._head
        history = head.blanked(self._history) if self._blank_history else self._history
        described = head.describe(window, history)
        logits: Tensor = head(described[None], window.hidden[None].float().cpu())[0][0].log_softmax(1)
        path = head.language.likeliest_path(logits.numpy(), history.context, history.last, head.blank)
        self._history = head.advance(self._history, window, path[: window.size])
        chosen = torch.tensor(path)[:, None]
        lifted = logits.scatter(1, chosen, logits.amax(1, keepdim=True) + _LEAD)
        return torch.where(chosen == logits.argmax(1, keepdim=True), logits, lifted)


class FrameStream:
    def __init__(self, encoder: BlockEncoder, corrector: Corrector | None) -> None:
        self._encoder, self._corrector = encoder, corrector
        self.blocks: list[np.ndarray] = []
        """Log-probabilities of [frames, labels], which later audio does not change."""
        self.ahead: list[int] = []
        """The likeliest label of each frame after them."""

    def hear(self, samples: np.ndarray, until: int | None = None) -> Generator[None, None, None]:
        """Take the windows that `samples` fill; or, at their end, those that reach frame `until`."""
        while until is None or self._encoder.done < until:
            if (window := self._encoder.step(samples, ended=until is not None)) is None:
                return
            logits = window.logits.cpu() if self._corrector is None else self._corrector(window)
            self.blocks.append(torch.log_softmax(logits[: window.size], 1).numpy())
            self.ahead = window.logits[window.size :].argmax(1).tolist()
            yield
