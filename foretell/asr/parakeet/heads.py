"""The two heads behind one interface: from the encoder's hidden states to hypotheses."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from foretell.asr.ctc.search import collapse, prefix_beam_search
from foretell.asr.ctc.timing import forced_align
from foretell.asr.hot_words import ContextGraph
from foretell.asr.parakeet.hypothesis import Emission, Hypothesis, TokenMask
from foretell.asr.parakeet.tdt import GreedyDecoder, beam_search
from foretell.decoding.encoding import encode
from foretell.decoding.jobs import Job
from foretell.kernels import Backend, Linear
from foretell.models.checkpoint import Checkpoint
from foretell.models.conformer import linear
from foretell.models.layers import Loader
from foretell.models.transducer import Transducer


class Head(Protocol):
    vocab_size: int
    blank: int
    projector: Linear
    """From the encoder's hidden states to the rows that the two searches read."""

    def greedy(self, encoded: Tensor, suppress: TokenMask | None) -> Job[Hypothesis]: ...

    def beam_search(
        self, encoded: Tensor, beam_size: int, hot_words: ContextGraph, suppress: TokenMask | None
    ) -> Job[list[Hypothesis]]:
        """The best texts, best first."""


class TdtHead:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.projector = linear(Loader(checkpoint, backend, ""), "encoder_projector")
        self.model = Transducer(checkpoint, backend)
        self.vocab_size, self.blank = self.model.vocab_size, self.model.blank
        self._greedy = GreedyDecoder(self.model)

    def greedy(self, encoded: Tensor, suppress: TokenMask | None) -> Job[Hypothesis]:
        return encode(self._greedy, (encoded, suppress), len(encoded))

    def beam_search(
        self, encoded: Tensor, beam_size: int, hot_words: ContextGraph, suppress: TokenMask | None
    ) -> Job[list[Hypothesis]]:
        return beam_search(self.model, encoded, beam_size, hot_words, suppress)


class CtcHead:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.projector = linear(Loader(checkpoint, backend, ""), "ctc_head")
        self.vocab_size = len(checkpoint["ctc_head.bias"])
        self.blank: int = checkpoint.config.get("pad_token_id", self.vocab_size - 1)

    def greedy(self, encoded: Tensor, suppress: TokenMask | None) -> Job[Hypothesis]:
        yield None
        logprobs = _logprobs(encoded, suppress)
        return self._align(logprobs, collapse(logprobs.argmax(1).tolist(), self.blank, self.blank), 0.0)

    def beam_search(
        self, encoded: Tensor, beam_size: int, hot_words: ContextGraph, suppress: TokenMask | None
    ) -> Job[list[Hypothesis]]:
        logprobs = _logprobs(encoded, suppress)
        nbest = yield from prefix_beam_search(logprobs, beam_size, self.blank, self.blank, hot_words)
        return [self._align(logprobs, labels, score) for labels, score in nbest]

    def _align(self, logprobs: np.ndarray, labels: Sequence[int], score: float) -> Hypothesis:
        path = forced_align(logprobs, labels, self.blank)
        assert path is not None, "the labels came from these frames"
        emissions = []
        for index, label in enumerate(labels):
            frames = np.flatnonzero(path == index).tolist()
            emissions.append(
                Emission(label, float(logprobs[frames, label].max()), (frames[0], frames[-1] + 1))
            )
        return Hypothesis.of(emissions, score)


def _logprobs(logits: Tensor, suppress: TokenMask | None) -> np.ndarray:
    logits = logits.float().cpu().clone()
    if suppress is not None:
        logits.numpy()[:, suppress] = -np.inf
    return logits.log_softmax(1).numpy()


HEADS: dict[str, type[TdtHead | CtcHead]] = {"parakeet_tdt": TdtHead, "parakeet_ctc": CtcHead}
"""By `model_type`."""
