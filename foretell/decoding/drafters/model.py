"""A smaller model of the same vocabulary as the drafter: trees of its likeliest tokens, or sampled chains."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from foretell.api.errors import ModelError, OptionError
from foretell.decoding.draft import MIN_PATH_PROB, ROOT, Draft, Drafter
from foretell.decoding.loop import PREFILL_TOKENS, verify
from foretell.kernels import Sampling
from foretell.models.llama import Llama, LlamaState
from foretell.models.tokenizer import Tokenizer

_WIDTH, _DEPTH = 4, 8
_TEMPERATURE = 0.7  # a greedy target agrees with the drafter's top token more often than its probability says
_SAMPLED_ACCEPT_PROB = 0.7
_SEED_SALT = 0xD8AF7  # keeps the draws independent of those that the verifier makes from the same seed


def require_same_vocabulary(target: Tokenizer, drafter: Tokenizer) -> None:
    """Call when loading. Either may have more tokens at the end, as a VLM has beside its base model."""
    for token in range(min(target.get_vocab_size(), drafter.get_vocab_size())):
        if (ours := target.id_to_token(token)) != (theirs := drafter.id_to_token(token)):
            raise ModelError(f"token {token} is {ours!r} to the target and {theirs!r} to the draft model")


class Follower:
    """The draft model's KV cache for one generation. The caller reserves `state` and releases it.

    Its cache holds real tokens only. Each level of a tree is run with all the nodes above it, and accepted
    tokens are read again with the next root. So no KV row has to follow a parent that was selected later, and
    the extra rows ride in passes whose cost is that of reading the weights.
    """

    def __init__(self, model: Llama, state: LlamaState, vocabulary: int) -> None:
        """`vocabulary` is the length of the target's logits."""
        self._model, self._state, self._vocabulary = model, state, vocabulary

    def read(self, prompt: Sequence[int]) -> Iterator[None]:
        """Read the prompt in chunks before decoding. Left to `propose`, its cost could pause drafting."""
        while self._state.cache.length < len(prompt) - 1:
            self._prefill_chunk(prompt)
            yield

    def catch_up(self, tokens: Sequence[int]) -> bool:
        """Whether one pass can read the rest of `tokens`. If not, read a chunk of them."""
        cache = self._state.cache
        if len(tokens) > cache.capacity:
            raise ValueError(f"{len(tokens)} tokens do not fit the draft model's {cache.capacity} rows")
        if len(tokens) - cache.length <= PREFILL_TOKENS:
            return True
        self._prefill_chunk(tokens)
        return False

    def room(self, tokens: Sequence[int]) -> int:
        return self._state.cache.capacity - len(tokens)

    def logits(self, tokens: Sequence[int], tree: Draft, nodes: Sequence[int]) -> Tensor:
        """fp32 [nodes, the target's vocabulary]: what follows each of these nodes of `tree`, or `ROOT`."""
        cache = self._state.cache
        uncached = tokens[cache.length :]
        hidden = self._run(uncached, tree)
        cache.length = len(tokens) - 1
        logits = self._model.logits(hidden[[len(uncached) + node for node in nodes]]).float()
        return pad(logits, (0, self._vocabulary - logits.shape[1]), value=-torch.inf)

    def _prefill_chunk(self, tokens: Sequence[int]) -> None:
        cache = self._state.cache
        uncached = tokens[cache.length : min(cache.length + PREFILL_TOKENS, len(tokens) - 1)]
        self._run(uncached, Draft())
        cache.length += len(uncached)

    def _run(self, uncached: Sequence[int], tree: Draft) -> Tensor:
        known = self._model.config.vocab_size  # a token that only the target has is read as token 0
        uncached = [token if token < known else 0 for token in uncached]
        return verify(self._model, [(self._state, uncached, tree)])[2].hidden


class ModelDrafter(Drafter):
    """Grows a tree as OPT-Tree does: a level a step, while a step is expected to pay.

    Unlike there, each step expands the likeliest leaves of any depth, and the probabilities are sharpened.
    """

    def __init__(self, follower: Follower, step_cost: float) -> None:
        """`step_cost` is the time of the small model's pass over that of the target's."""
        self._follower, self._step_cost = follower, step_cost

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        draft = Draft()
        if not self._follower.catch_up(tokens):
            return draft
        path_probs, expanded, leaves = {ROOT: 1.0}, list[int](), [ROOT]
        for _ in range(_DEPTH):
            rows = [ROOT] if leaves == [ROOT] else range(len(expanded) - len(leaves), len(expanded))
            logits = self._follower.logits(tokens, draft.select(expanded), rows)
            best = (logits / _TEMPERATURE).softmax(-1).topk(_WIDTH)
            for leaf, top, probs in zip(leaves, best.indices.tolist(), best.values.tolist(), strict=True):
                for token, prob in zip(top, probs, strict=True):
                    if path_probs[leaf] * prob >= MIN_PATH_PROB:
                        path_probs[draft.add(token, leaf, prob)] = path_probs[leaf] * prob

            ranked = sorted(range(len(draft)), key=lambda node: -path_probs[node])[:limit]
            room = min(_WIDTH, self._follower.room(tokens) - len(expanded))
            leaves = [node for node in ranked if node not in expanded][:room]
            # The next level should be right about as often as the first. It must raise the tokens a second.
            first = sum(path_probs[node] for node in ranked if draft.parents[node] == ROOT)
            gain = first * sum(path_probs[leaf] for leaf in leaves)
            expected_tokens = 1 + sum(path_probs[node] for node in ranked)
            if gain <= self._step_cost * expected_tokens / (1 + self._step_cost):
                break
            expanded += leaves
        return draft.select(ranked)


class SampledDrafter(Drafter):
    """Draws a chain from the small model, with the distributions that p/q rejection sampling needs."""

    def __init__(self, follower: Follower, sampling: Sampling, length: int = 4) -> None:
        if sampling.temperature <= 0:
            raise OptionError("a sampled draft needs a temperature above 0")
        self._follower, self._sampling, self._length = follower, sampling, length

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        draft, node = Draft(), ROOT
        if not self._follower.catch_up(tokens):
            return draft
        generator = np.random.default_rng([_SEED_SALT, self._sampling.seed % 2**64, len(tokens)])
        for _ in range(min(self._length, limit, self._follower.room(tokens) + 1)):
            q = (self._follower.logits(tokens, draft, [node])[0] / self._sampling.temperature).softmax(0)
            draft.distributions[node] = q
            weights = q.cpu().double().numpy()
            token = int(generator.choice(len(weights), p=weights / weights.sum()))
            # This must not depend on the draws: cutting the chain by it would then bias the output.
            node = draft.add(token, node, _SAMPLED_ACCEPT_PROB)
        return draft
