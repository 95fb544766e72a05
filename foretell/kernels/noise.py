"""Counter-based random numbers: each is a hash of a key and a counter, so every path computes the same ones.

A position in a sequence has one key. Counter `t` gives token `t` its noise, and counters from `SPARE` on give
the further draws that an acceptance rule makes there.
"""

from functools import cache
from hashlib import blake2b

import torch
from torch import Tensor

SPARE = 1 << 30
MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
"""Those of MurmurHash3's 32-bit finaliser."""
BELOW_ONE = 1 - 2.0**-24

_MASK = 0xFFFFFFFF


def key(seed: int, position: int) -> int:
    """32 bits. The host computes them for every back end."""
    return int.from_bytes(blake2b(f"{seed},{position}".encode(), digest_size=4).digest())


def bits(key: int, counter: int) -> int:
    """32 random bits, which can serve as the key of an independent stream."""
    return _mix(_mix(counter) ^ key)


def uniform(key: int, counter: int) -> float:
    """In [0, 1), and exact in fp32. It can be 0, so compare strictly."""
    return (bits(key, counter) >> 8) * 2.0**-24


def gumbel(key: int, vocabulary: int, device: torch.device) -> Tensor:
    """fp32 [vocabulary] of standard Gumbel noise, all finite."""
    drawn = _mix_tensor(_mixed_tokens(vocabulary, device) ^ _signed(key))
    # Small uniforms make the large noise, and fp32 is dense near 0, so rare tokens keep their true chance.
    u = _shift(drawn, 1).float().add_(0.5).mul_(2.0**-31).clamp_max_(BELOW_ONE)
    return u.neg_().log1p_().neg_().log_().neg_()


def _mix(x: int) -> int:
    x = (x ^ x >> 16) * MULTIPLIERS[0] & _MASK
    x = (x ^ x >> 13) * MULTIPLIERS[1] & _MASK
    return x ^ x >> 16


def _mix_tensor(x: Tensor) -> Tensor:
    """`_mix` on int32, whose products wrap as unsigned ones do. torch cannot shift uint32."""
    x = _shift(x, 16).bitwise_xor_(x).mul_(_signed(MULTIPLIERS[0]))
    x = _shift(x, 13).bitwise_xor_(x).mul_(_signed(MULTIPLIERS[1]))
    return _shift(x, 16).bitwise_xor_(x)


def _shift(x: Tensor, places: int) -> Tensor:
    return (x >> places).bitwise_and_(_MASK >> places)


def _signed(value: int) -> int:
    return value - (value >> 31 << 32)


@cache
def _mixed_tokens(vocabulary: int, device: torch.device) -> Tensor:
    return _mix_tensor(torch.arange(vocabulary, dtype=torch.int32, device=device))
