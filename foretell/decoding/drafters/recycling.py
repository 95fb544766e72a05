"""Token Recycling: a table of the target's likeliest successors to each token.

As in the paper, every verified node overwrites its token's row, rejected nodes too. Unlike there, the tree
is grown from the stored probabilities instead of a fixed shape, and the table starts empty for each
generation: a shared one would let one client's text change how fast another's is written.
"""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from foretell.decoding.draft import Draft, Verdict, grow_tree

_SUCCESSORS = 8
_BLOCK = 128
_BACKLOG = 4  # passes kept while drafting is paused; each holds on to its logits
# A row was written in another context, so its probabilities are flattened and discounted.
_TEMPERATURE, _DISCOUNT = 1.5, 0.55


class RecyclingDrafter:
    def __init__(self) -> None:
        self._table: dict[int, list[tuple[int, float, int]]] = {}
        self._pending: deque[Verdict] = deque(maxlen=_BACKLOG)

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        # Each pass added one token for each row of its path, which gives the position of its root.
        root = len(tokens) - 1 - sum(len(verdict.path) for verdict in self._pending)
        while self._pending:
            verdict = self._pending.popleft()
            self._recycle(verdict, tokens[root])
            root += len(verdict.path)
        return grow_tree(tokens[-1], lambda token: self._table.get(token, ()), limit)

    def observe(self, verdict: Verdict) -> None:
        self._pending.append(verdict)

    def _recycle(self, verdict: Verdict, root: int) -> None:
        logits, indices = top_tokens(verdict.logits, _SUCCESSORS)
        successors = indices.tolist()
        probs = ((logits.float() / _TEMPERATURE).softmax(-1) * _DISCOUNT).tolist()
        tokens = [root, *verdict.draft.tokens]
        # Where a token is in the tree twice, the row nearer the truth is written last.
        for row in (*reversed(range(len(tokens))), *verdict.path):
            self._table[tokens[row]] = list(zip(successors[row], probs[row], successors[row], strict=True))


def top_tokens(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`logits.topk(count)`, faster on a CPU: the best tokens lie in the blocks that have the best maxima."""
    rows, vocabulary = logits.shape
    whole = vocabulary // _BLOCK
    if whole <= count:
        return logits.topk(min(count, vocabulary))
    blocks = logits[:, : whole * _BLOCK].view(rows, whole, _BLOCK).amax(2).topk(count).indices
    inside = (blocks[:, :, None] * _BLOCK + torch.arange(_BLOCK, device=logits.device)).flatten(1)
    rest = torch.arange(whole * _BLOCK, vocabulary, device=logits.device).expand(rows, -1)
    candidates = torch.cat([inside, rest], dim=1)
    values, indices = logits.gather(1, candidates).topk(count)
    return values, candidates.gather(1, indices)
