"""The probability of each of some fixed answers, from verifying the tree of their tokens.

It is the probability that a model which may write nothing else writes that answer: at each fork of the tree,
the model's probabilities are normalised over the branches. So they add up to 1, and length is no handicap.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from foretell.decoding.draft import ROOT, Draft
from foretell.decoding.generation import Prefill
from foretell.decoding.jobs import AwaitRows, Decode, Job
from foretell.decoding.loop import DecodeLoop, verify
from foretell.decoding.sizing import MAX_NODES
from foretell.models.target import State

_END = -1
"""In place of a token, for the branch on which an answer ends."""


class ChoiceTree:
    def __init__(self, answers: Sequence[Sequence[int]], endings: Sequence[int]) -> None:
        """`answers` are distinct. Where one is the start of another, any of `endings` counts as its end."""
        self._endings, self._tree = np.array(endings), Draft()
        self._branches: dict[int, dict[int, int]] = {ROOT: {}}  # by parent and token, the child
        self._leaves = [self._insert([*tokens, _END]) for tokens in answers]
        self.lengths = [len(tokens) + 1 for tokens in answers]
        """In tokens, with the end token."""

        # Only a fork needs logits. Each pass verifies the paths to as many forks as fit.
        self.passes: list[list[int]] = [[]]
        for fork in (node for node, branches in self._branches.items() if len(branches) > 1):
            nodes = {*self.passes[-1], *(path := self._path(fork))}
            if len(nodes) > MAX_NODES and self.passes[-1]:
                self.passes.append(path)
            else:
                self.passes[-1] = sorted(nodes)

    @property
    def rows_needed(self) -> int:
        """KV rows after those of the prompt."""
        return max(map(len, self.passes))

    def _insert(self, tokens: Sequence[int]) -> int:
        node = ROOT
        for token in tokens:
            if token not in (branches := self._branches.setdefault(node, {})):
                branches[token] = self._tree.add(token, node, 1.0)
            node = branches[token]
        return node

    def _path(self, node: int) -> list[int]:
        nodes = []
        while node != ROOT:
            nodes.append(node)
            node = self._tree.parents[node]
        return nodes[::-1]

    def score(self, loop: DecodeLoop, state: State, prompt: list[int]) -> Job[Tensor]:
        """[answers]: their log-probabilities after `prompt`. None of the tree's KV rows is committed."""
        target, logprobs = loop.target, dict[int, float]()  # of each fork's children
        for nodes in self.passes:
            while True:
                yield AwaitRows(target.pool, state.cache, len(prompt) + len(nodes))
                if state.cache.length == len(prompt) - 1:
                    break
                yield Decode(loop, Prefill(state, prompt[:-1]))  # It was preempted while it waited.
            _, _, output = verify(target, [(state, prompt[-1:], self._tree.select(nodes))])
            forks = {row: node for row, node in enumerate([ROOT, *nodes]) if len(self._branches[node]) > 1}
            if forks:
                logits = target.logits(output.hidden[list(forks)]).float().cpu()  # [forks, vocabulary]
                for fork, row in zip(forks.values(), logits, strict=True):
                    logprobs |= self._branch_logprobs(self._branches[fork], row)
        yield None  # so that the engine has counted the last pass's time
        sums = [sum(logprobs.get(node, 0.0) for node in self._path(leaf)) for leaf in self._leaves]
        return torch.tensor(sums, dtype=torch.float64)

    def _branch_logprobs(self, branches: dict[int, int], logits: Tensor) -> dict[int, float]:
        tokens = [token for token in branches if token != _END]
        scores = logits[[*branches]]
        if _END in branches:
            endings = np.setdiff1d(self._endings, tokens, assume_unique=True)
            scores[[*branches].index(_END)] = logits[endings].logsumexp(0)
        return dict(zip(branches.values(), scores.double().log_softmax(0).tolist(), strict=True))
