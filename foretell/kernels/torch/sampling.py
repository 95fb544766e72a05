"""Sampling the target's next token at every node of a draft tree.

Sampling is Gumbel-max, with noise keyed on the seed and the position. A node therefore gets the token that
plain decoding would sample there, and a draft cannot change the output.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foretell.api.errors import OptionError
from foretell.kernels import rng
from foretell.kernels.batch import TreeBatch

_TOP_P_CANDIDATES = 256  # top-p sorts this many tokens at first: a whole vocabulary costs more than a pass


@dataclass(frozen=True)
class Sampling:
    """One request's sampling parameters: temperature, then top-k, then top-p. Temperature 0 is greedy.

    Tokens that tie with the last one kept are kept too, so that no result depends on the order of a sort.
    """

    temperature: float = 0.0
    seed: int = 0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if self.temperature != 0 and not 1e-6 <= self.temperature <= 1e6:
            raise OptionError(f"temperature must be 0, or from 1e-6 to 1e6, not {self.temperature}")
        if not isinstance(self.seed, int):
            raise OptionError(f"seed must be an integer, not {self.seed!r}")
        if not isinstance(self.top_k, int) or self.top_k < 0:
            raise OptionError(f"top_k must be a positive integer, or 0 for no limit, not {self.top_k!r}")
        if not 0 < self.top_p <= 1:
            raise OptionError(f"top_p must be above 0 and at most 1, not {self.top_p}")

    def apply_top_k_top_p(self, logits: Tensor) -> Tensor:
        """fp32 [rows, vocab_size], with -inf for the tokens that top-k and top-p rule out."""
        logits = logits.float()
        if 0 < self.top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -torch.inf)
        if self.top_p < 1:
            logits = logits.masked_fill(logits < self._top_p_cutoff(logits), -torch.inf)
        return logits

    def probs(self, logits: Tensor) -> Tensor:
        """fp32 [rows, vocab_size]: the distribution that is sampled. The temperature must be above 0."""
        return (self.apply_top_k_top_p(logits) / self.temperature).softmax(-1)

    def _top_p_cutoff(self, logits: Tensor) -> Tensor:
        """[rows, 1]: the lowest logit of the fewest tokens whose probabilities sum to `top_p`."""
        probs, k = (logits / self.temperature).softmax(-1), _TOP_P_CANDIDATES
        while True:
            sorted_logits, tokens = logits.topk(min(k, logits.shape[1]))
            below_top_p = probs.gather(1, tokens).cumsum(-1) < self.top_p
            if k >= logits.shape[1] or not below_top_p[:, -1].any():
                return sorted_logits.gather(1, below_top_p[:, :-1].sum(-1, keepdim=True))
            k *= 16


def pick_tokens(logits: Tensor, batch: TreeBatch, samplings: Sequence[Sampling]) -> tuple[Tensor, Tensor]:
    """The token after each node (int32 [nodes]), and its log-probability at temperature 1 (fp32 [nodes])."""
    logits = logits.float()
    tokens = logits.argmax(-1)
    for span, sampling in zip(batch.spans, samplings, strict=True):
        if sampling.temperature > 0:
            nodes = span.node_slice
            depths = batch.depths[nodes]
            keys = [rng.position_key(sampling.seed, span.prefix_len + d) for d in range(max(depths) + 1)]
            noise = [rng.gumbel(key, logits.shape[1], logits.device) for key in keys]
            scores = torch.stack([noise[depth] for depth in depths]).mul_(sampling.temperature)
            tokens[nodes] = scores.add_(sampling.apply_top_k_top_p(logits[nodes])).argmax(-1)
    return gather_logprobs(logits, tokens)


def gather_logprobs(logits: Tensor, tokens: Tensor | Sequence[int]) -> tuple[Tensor, Tensor]:
    """One token for each row of `logits` as int32 [rows], and their log-probabilities as fp32 [rows]."""
    logits, tokens = logits.float(), torch.as_tensor(tokens, device=logits.device)
    return tokens.int(), logits.gather(1, tokens[:, None])[:, 0] - logits.logsumexp(-1)


def draw(logits: Tensor, sampling: Sampling, key: int) -> tuple[int, Tensor]:
    """Sample a draft token from [1, vocab_size] logits with a 32-bit key. Also returns its distribution."""
    probs = sampling.probs(logits)[0]
    return sample_from_probs(probs, key), probs


def sample_from_probs(probs: Tensor, key: int) -> int:
    return int(gumbel_max(probs, key))


def gumbel_max(probs: Tensor, key: int) -> Tensor:
    """A sample from [vocab_size] probabilities, which need not sum to 1. It stays on their device, as [1]."""
    return rng.gumbel(key, len(probs), probs.device).add_(probs.log()).argmax(0, keepdim=True)
