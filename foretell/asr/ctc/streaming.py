"""Blockwise streaming: a live utterance's labels, chosen as its audio arrives, for its partials."""

from collections.abc import Generator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from foretell.asr.ctc.label_context import BlockCorrector
from foretell.decoding.encoding import encode
from foretell.decoding.jobs import Job
from foretell.media.source import read_samples
from foretell.models.wav2vec2 import BlockConfig, BlockEncoder, Wav2Vec2, compute_prefix_kv

BLOCKS = BlockConfig(size=16, ahead=18, behind=192)
"""0.32 s, 0.36 s and 3.84 s."""

# One sentence, spoken by Piper's en_US-ljspeech-medium, a voice trained on public-domain recordings.
_PREFIX_AUDIO = Path(__file__).with_name("prefix.ogg")
_PREFIX_STRIDE = 10  # one frame in this many is kept; more raise the error rate


def default_prefix_kv(model: Wav2Vec2) -> Tensor:
    """Keys and values of some unrelated speech, which every window attends to besides its own past.

    The model was trained on long utterances, so its attention spends part of its weight on distant speech.
    A window has none on its right, and at first none on its left, and without this prefix it makes errors.
    """
    return compute_prefix_kv(model, read_samples(_PREFIX_AUDIO), _PREFIX_STRIDE)


class WindowEncoder:
    """The transformer as an `Encoder` of live streams' full windows, each with its stream's KV rows."""

    def __init__(self, model: Wav2Vec2) -> None:
        self.batch_frames = model.batch_frames

    def encode(
        self, inputs: Sequence[tuple[BlockEncoder, Tensor]]
    ) -> Generator[None, None, Sequence[Tensor]]:
        yield from ()  # In one slice, so that a cancelled partial never writes to the rows of the next.
        encoders, windows = zip(*inputs, strict=True)
        return BlockEncoder.forward(encoders, torch.stack(windows)).unbind()


class BlockStream:
    def __init__(
        self, encoder: BlockEncoder, windows: WindowEncoder, corrector: BlockCorrector | None
    ) -> None:
        self._encoder, self._windows, self._corrector = encoder, windows, corrector
        self.path: list[int] = []
        """The label of each frame in the blocks so far. Later audio does not change them."""
        self.lookahead_path: list[int] = []
        """The likeliest label of each frame after the last block."""

    def encode(self, samples: np.ndarray) -> Job[None]:
        """Encode each new window that `samples` fill. They start with the utterance."""
        while (x := self._encoder.embed(samples, ended=False)) is not None:
            window = self._encoder.commit((yield from encode(self._windows, (self._encoder, x), len(x))))
            logits = window.logits if self._corrector is None else self._corrector(window)
            self.path += logits[: window.size].argmax(1).tolist()
            self.lookahead_path = window.logits[window.size :].argmax(1).tolist()
