"""Heads that take turns, and a chain of draws from a recurrent MLP, torch path.

A small model's pass takes a millisecond or two, so the dozens of small operators here would cost more than
the drafts gain. The C path does each in one call.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foretell.kernels.acceptance import Sampling
from foretell.kernels.linear import Linear


@dataclass(frozen=True, eq=False)
class Slots:
    """Head `s` gives the logits of the tokens `legal[s]`, and a token of slot `s` is followed by the next."""

    heads: Sequence[Linear]
    legal: Sequence[range]
    vocabulary: int


@dataclass(frozen=True, eq=False)
class Recurrence:
    """x = state(hidden) + tokens[token], and the next hidden state is x + down(up(x))."""

    tokens: Tensor
    """[vocabulary, width]"""
    state: Linear
    up: Linear
    down: Linear
    slots: Slots
    stop: int
    """The token that ends a chain."""


def slot_logits(slots: Slots, hidden: Tensor, which: Sequence[int]) -> Tensor:
    """[rows, vocabulary]: each row through the head of its slot, and -inf for the other slots' tokens."""
    by_slot = defaultdict(list)
    for row, slot in enumerate(which):
        by_slot[slot].append(row)
    logits = hidden.new_full((len(hidden), slots.vocabulary), -torch.inf)
    for slot, rows in by_slot.items():
        legal = slots.legal[slot]
        logits[rows, legal.start : legal.stop] = slots.heads[slot](hidden[rows])
    return logits


def draw_chain(
    draw: Callable[[Tensor, Sampling, int], tuple[int, Tensor]],
    network: Recurrence,
    hidden: Tensor,
    token: int,
    slot: int,
    sampling: Sampling,
    keys: Sequence[int],
) -> tuple[list[int], Tensor]:
    """A token for each key, the first of `slot`, and fp32 [keys, vocabulary]: what each was drawn from.

    `hidden` is [1, width], and predicted `token`.
    """
    slots, tokens = network.slots, list[int]()
    q = torch.zeros(len(keys), slots.vocabulary, device=hidden.device)
    while token != network.stop and len(tokens) < len(keys):
        x = network.state(hidden, network.tokens[token : token + 1])
        hidden, legal = network.down(network.up(x), x), slots.legal[slot]
        code, q[len(tokens), legal.start : legal.stop] = draw(
            slots.heads[slot](hidden), sampling, keys[len(tokens)]
        )
        tokens.append(token := legal[code])
        slot = (slot + 1) % len(slots.heads)
    return tokens, q
