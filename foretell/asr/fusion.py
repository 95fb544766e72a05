"""LLM fusion: a language model scores an utterance's best hypotheses, as one prefix tree in one pass.

Hypotheses arrive as text and are tokenised afresh, so the recognizer's vocabulary does not matter.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from foretell.api.options import TranscribeOptions
from foretell.decoding.draft import ROOT, Draft
from foretell.decoding.jobs import Meter
from foretell.decoding.loop import measure_cost, verify
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import Llama, LlamaState

_PROMPT_TOKENS, _EARLIER_TOKENS = 64, 48
_MAX_NODES = 256  # the worst hypotheses are left out of a larger tree
_KV_ROWS = 4_096
_LOGIT_ROWS = 32  # logits are computed for this many nodes at a time, to bound memory


class Candidate(NamedTuple):
    text: str
    score: float
    """The recognizer's log-probability, with any bonus for hot words."""


@dataclass(frozen=True)
class PrefixTree:
    shared: list[int]
    """The tokens that every text starts with. They do not affect the ranking, so they count as context."""
    draft: Draft
    paths: list[list[int]]
    """Each text's nodes."""

    @classmethod
    def build(cls, texts: Sequence[Sequence[int]]) -> "PrefixTree":
        """Build the tree of as many of the first texts as fit, and of two at least."""
        draft, nodes, paths = Draft(), dict[tuple[int, int], int](), list[list[int]]()
        shared = 0
        while all(len(text) > shared and text[shared] == texts[0][shared] for text in texts):
            shared += 1
        for text in texts:
            size, path = len(draft), [ROOT]
            for token in text[shared:]:
                if (path[-1], token) not in nodes:
                    nodes[path[-1], token] = draft.add(token, path[-1], 1.0)
                path.append(nodes[path[-1], token])
            if len(draft) > _MAX_NODES and len(paths) >= 2:
                draft = draft.select(range(size))
                break
            paths.append(path[1:])
        return cls(list(texts[0][:shared]), draft, paths)


class Fusion:
    """Build and use it on the engine's thread."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.name = checkpoint.name
        self.model = Llama(checkpoint, backend, _KV_ROWS)
        self._tokenizer = checkpoint.tokenizer(split_special_tokens=True)
        self._start = list(self._tokenizer.encode("").ids[:1])  # if the model has such a token
        self._newline = self._tokenizer.encode("\n", add_special_tokens=False).ids
        config = self.model.config
        backend.compile_kernels(config.num_heads, config.num_kv_heads, config.head_dim)
        state = self.model.reserve(64)
        self._cost = measure_cost(self.model, state)
        self.model.release(state)

    def encode(self, text: str) -> list[int]:
        """Tokenize text as a continuation. Some tokenizers would add a space at the start of a text."""
        tokens = list(self._tokenizer.encode("\n" + text, add_special_tokens=False).ids)
        return tokens[len(self._newline) :]

    def context(self, prompt: str, earlier: str) -> list[int]:
        """The tokens before the hypotheses. There is always one, to predict the first word from."""
        prompt_tokens = [*self.encode(prompt.strip()), *self._newline[-1:]][-_PROMPT_TOKENS:]
        return [*self._start, *prompt_tokens, *self.encode(earlier.strip())[-_EARLIER_TOKENS:]]

    def choose(
        self,
        candidates: Sequence[Candidate],
        earlier: str,
        options: TranscribeOptions,
        lm_weight: float,
        meter: Meter,
    ) -> int:
        """The index of the best candidate. They come in the recognizer's order, so a timeout gives 0."""
        if len(candidates) < 2:
            return 0
        deadline = time.monotonic() + options.fusion_seconds
        context = self.context(options.prompt, earlier)
        tree = PrefixTree.build([self.encode(" " * bool(earlier) + c.text) for c in candidates])
        rows = len(context) + len(tree.shared) + len(tree.draft)
        state = self.model.reserve(rows)  # nothing yields while it is held, so the pool is free
        try:
            # A pass cannot be stopped, so one that would end late is not begun.
            on_time = time.monotonic() + self._cost.at(rows) < deadline
            scores = self.score(state, context, tree) if on_time else []
        finally:
            self.model.release(state)
        if not on_time or time.monotonic() > deadline:
            meter.lossy.add("fusion_timeout")
            return 0
        meter.lossy.add("fusion")
        totals = [c.score + lm_weight * score for c, score in zip(candidates, scores, strict=False)]
        return totals.index(max(totals))

    def score(self, state: LlamaState, context: Sequence[int], tree: PrefixTree) -> list[float]:
        """Each text's log-probability after the shared tokens. `state` may hold the start of the context."""
        # A leaf's logits are not needed, so only the nodes with children are run.
        inner = sorted(set(tree.draft.parents) - {ROOT})
        uncached_tokens = [*context, *tree.shared][state.cache.length :]
        hidden = verify(self.model, [(state, uncached_tokens, tree.draft.select(inner))])[2].hidden[
            len(uncached_tokens) - 1 :
        ]
        rows = {node: row for row, node in enumerate([ROOT, *inner])}
        parents = torch.tensor([rows[parent] for parent in tree.draft.parents], device=hidden.device)
        tokens = torch.tensor(tree.draft.tokens, device=hidden.device)
        logprobs = torch.zeros(len(tokens), device=hidden.device)
        for first in range(0, len(hidden) if len(tokens) else 0, _LOGIT_ROWS):
            table = self.model.logits(hidden[first : first + _LOGIT_ROWS]).float().log_softmax(1)
            in_chunk = (parents >= first) & (parents < first + _LOGIT_ROWS)
            logprobs[in_chunk] = table[parents[in_chunk] - first, tokens[in_chunk]]
        values = logprobs.tolist()
        return [sum(values[node] for node in path) for path in tree.paths]
