"""Drafting with the trained layer. Its trees grow as EAGLE-2's do, but only as deep as they stay likely."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from foretell.api.vision import DraftVisual
from foretell.decoding.draft import ROOT, Draft, Verdict, grow_tree
from foretell.kernels import TreeBatch
from foretell.vlm.eagle.compressor import text_rows
from foretell.vlm.eagle.network import Network
from foretell.vlm.eagle.shape import HEAD_SIZE
from foretell.vlm.model import Reading

_CHILDREN, _FRONTIER, _DEPTH = 6, 4, 8
_FLOOR = 0.03  # no node less likely is worth verifying
_WORTH_A_STEP = 0.3  # the chance that the accepted path reaches the frontier
_EXPAND = 0.08


class EagleDrafter:
    def __init__(
        self,
        network: Network,
        tokens: Sequence[int],
        tiles: Mapping[int, int],
        reading: Reading,
        capacity: int,
        visual: DraftVisual = "gate",
    ) -> None:
        """Takes in the prompt. `reading` has all its rows but the last, and `capacity` is the target's."""
        self._network, backend = network, network.backend
        x = network.enter(reading.features, list(tokens[1:]))
        self.visual = network.compressor.choose(x, tiles) if visual == "gate" else visual
        seen = network.compressor(self.visual, x, tiles, reading.attention)
        x = torch.cat([seen, x[text_rows(tiles, len(x))[:-1].to(x.device)]])

        # The drafter counts its own positions: the visual rows share the first, however many they are.
        self._visual, self._length = len(seen), len(x)
        rows = len(x) + capacity - len(reading.features) + _FRONTIER * _DEPTH + 1
        self._cache = x.new_empty(2, network.shape.heads, rows, HEAD_SIZE, dtype=backend.cache_dtype)
        self._write(x)
        self._unread = [reading.features[-1:]]

    def observe(self, verdict: Verdict) -> None:
        assert verdict.features is not None
        self._unread.append(verdict.features[verdict.path])

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        network, draft = self._network, Draft()
        states, qkv = self._catch_up(tokens)
        # The rows that have been run are a tree of their own, whose root is the newest cached row.
        parents, rows = [-1], {ROOT: 0}
        frontier, chances = [ROOT], {ROOT: 1.0}
        for depth in range(1, _DEPTH + 1):
            first = len(draft)
            for parent, children in zip(frontier, self._likeliest(states, 0), strict=True):
                for token, odds in children:
                    if (chance := chances[parent] * odds) >= _FLOOR:
                        chances[draft.add(token, parent, odds)] = chance
            best = sorted(range(first, len(draft)), key=chances.__getitem__, reverse=True)[:_FRONTIER]
            best = [node for node in best if chances[node] >= _EXPAND]
            if depth == min(_DEPTH, limit) or sum(chances[node] for node in best) < _WORTH_A_STEP:
                break
            above = [frontier.index(draft.parents[node]) for node in best]
            x = network.carry(states[above], [draft.tokens[node] for node in best])
            for node in (frontier := best):
                rows[node] = len(parents)
                parents.append(rows[draft.parents[node]])
            position = self._length - 1 - self._visual + depth
            qkv = torch.cat([qkv, network.project(x, network.factors([position]))])
            states = self._finish(x, qkv, parents)
        return draft

    def _catch_up(self, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Cache a row for each token accepted since the last draft. Returns the newest's state and qkv."""
        if self._unread:  # empty when a failed pass is repeated
            features = self._unread[0] if len(self._unread) == 1 else torch.cat(self._unread)
            x = self._network.enter(features, list(tokens[-len(features) :]))
            self._unread, self._length = [], self._length + len(x)
            qkv = self._write(x)[-1:]
            self._newest = self._finish(x[-1:], qkv, [-1]), qkv
        return self._newest

    def _write(self, x: Tensor) -> Tensor:
        """Cache `x` as the newest rows. With one layer, only the row that is drafted from needs attention."""
        rows = range(self._length - len(x), self._length)
        qkv = self._network.project(x, self._network.factors([max(row - self._visual, 0) for row in rows]))
        self._cache[:, :, rows.start : rows.stop] = qkv[:, 1:].permute(1, 2, 0, 3)
        return qkv

    def _finish(self, x: Tensor, qkv: Tensor, parents: list[int]) -> Tensor:
        """The states of `x`, which are the last rows of the tree."""
        backend = self._network.backend
        batch = TreeBatch([parents], [0], [self._length - 1], backend.device)
        q, k, v = qkv.unbind(1)
        return self._network.finish(backend.tree_attention(q, k, v, self._cache, batch)[-len(x) :], x)

    def _likeliest(self, states: Tensor, ahead: int) -> list[list[tuple[int, float]]]:
        """Each state's likeliest tokens, with their odds."""
        vocabulary = self._network.vocabulary
        odds, columns = self._network.heads[ahead](states).softmax(1).topk(_CHILDREN)
        return [
            [(vocabulary[column], value) for column, value in zip(*row, strict=True)]
            for row in zip(columns.tolist(), odds.tolist(), strict=True)
        ]


class FlashDrafter(EagleDrafter):
    """Several tokens from one pass of the drafter, as in FLASH, but from extra heads and not placeholders.

    A later token is guessed without the ones before it, so these drafts are cheaper and less often right.
    """

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        states, _ = self._catch_up(tokens)
        levels = [self._likeliest(states, ahead)[0] for ahead in range(len(self._network.heads))]

        def expand(depth: int) -> list[tuple[int, float, int]]:
            return [(token, odds, depth + 1) for token, odds in levels[depth]] if depth < len(levels) else []

        return grow_tree(0, expand, limit)
