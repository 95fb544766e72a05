"""Kernels for speech models: an output head for each codebook, and drafting a chain with a recurrent MLP.

A small model's pass takes a millisecond or two, so the dozens of small operators here would cost more than
the drafts gain. The C back end does each function in one call.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foretell.kernels.torch.linear import Linear
from foretell.kernels.torch.sampling import Sampling, gumbel_max


class CodebookHeads(NamedTuple):
    """Tokens cycle through the slots of a frame. `heads[slot]` gives the logits of `token_ranges[slot]`."""

    heads: Sequence[Linear]
    token_ranges: Sequence[range]
    vocab_size: int


class RecurrentDrafter(NamedTuple):
    """With x = state_proj(hidden) + embeddings[token], the next hidden state is x + down_proj(up_proj(x))."""

    embeddings: Tensor
    """[vocab_size, hidden_size]"""
    state_proj: Linear
    up_proj: Linear
    down_proj: Linear
    codebooks: CodebookHeads
    stop_token: int


def slot_logits(codebooks: CodebookHeads, hidden: Tensor, slots: Sequence[int]) -> Tensor:
    """[rows, vocab_size]: each row through the head of its slot, with -inf for the other slots' tokens."""
    rows_by_slot = defaultdict(list)
    for row, slot in enumerate(slots):
        rows_by_slot[slot].append(row)
    logits = hidden.new_full((len(hidden), codebooks.vocab_size), -torch.inf)
    for slot, rows in rows_by_slot.items():
        allowed = codebooks.token_ranges[slot]
        logits[rows, allowed.start : allowed.stop] = codebooks.heads[slot](hidden[rows])
    return logits


def draw_chain(
    drafter: RecurrentDrafter, hidden: Tensor, token: int, slot: int, sampling: Sampling, keys: Sequence[int]
) -> tuple[list[int], Tensor]:
    """Sample a draft token for each random key, starting in `slot` and ending early at the stop token.

    `hidden` is the [1, hidden_size] state that predicted `token`. Also returns the distribution of each draft
    token, as fp32 [keys, vocab_size]. The whole chain is drawn before any of it is read, so that a GPU is
    waited for once.
    """
    (heads, token_ranges, vocab_size), drawn = drafter.codebooks, list[Tensor]()
    probs = torch.zeros(len(keys), vocab_size, device=hidden.device)
    if token == drafter.stop_token or not keys:
        return [], probs
    for step, key in enumerate(keys):
        embedding = (
            drafter.embeddings.index_select(0, drawn[-1]) if drawn else drafter.embeddings[token, None]
        )
        x = drafter.state_proj(hidden, embedding)
        hidden, allowed = drafter.down_proj(drafter.up_proj(x), x), token_ranges[slot]
        probs[step, allowed.start : allowed.stop] = q = sampling.probs(heads[slot](hidden))[0]
        drawn.append(gumbel_max(q, key).add_(allowed.start))
        slot = (slot + 1) % len(heads)
    tokens = torch.cat(drawn).tolist()
    if drafter.stop_token in tokens:
        del tokens[tokens.index(drafter.stop_token) + 1 :]
        probs[len(tokens) :] = 0
    return tokens, probs
