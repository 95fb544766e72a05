"""Counter-based random numbers. Each is a hash of a key and a counter, so all back ends get the same ones.

Each position in a sequence has a key. Counter `t` gives token `t` its Gumbel noise, and the counters from
`AUX_COUNTER` on give the further random numbers that rejection sampling needs at that position.
"""

from functools import cache
from hashlib import blake2b

import torch
from torch import Tensor

AUX_COUNTER = 1 << 30
MURMUR_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
BELOW_ONE = 1 - 2.0**-24
"""The largest fp32 below 1."""

_MASK = 0xFFFFFFFF


def position_key(seed: int, position: int) -> int:
    """The 32-bit key of one position. It is computed on the host for every back end."""
    return int.from_bytes(blake2b(f"{seed},{position}".encode(), digest_size=4).digest())


def random_bits(key: int, counter: int) -> int:
    """32 random bits, which can also serve as the key of an independent stream."""
    return _fmix32(_fmix32(counter) ^ key)


def uniform(key: int, counter: int) -> float:
    """A number in [0, 1) that is exact in fp32. It can be 0, so compare it with `<`."""
    return (random_bits(key, counter) >> 8) * 2.0**-24


def gumbel(key: int, vocab_size: int, device: torch.device) -> Tensor:
    """fp32 [vocab_size] of standard Gumbel noise, all finite."""
    bits = _fmix32_tensor(_hashed_counters(vocab_size, device) ^ _to_int32(key))
    # This is -log(-log(1 - u)), so that large noise comes from small u. fp32 is dense near 0, and rare tokens
    # therefore keep their true probability.
    u = _logical_shift(bits, 1).float().add_(0.5).mul_(2.0**-31).clamp_max_(BELOW_ONE)
    return u.neg_().log1p_().neg_().log_().neg_()


def _fmix32(x: int) -> int:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ x >> 16) * MURMUR_MULTIPLIERS[0] & _MASK
    x = (x ^ x >> 13) * MURMUR_MULTIPLIERS[1] & _MASK
    return x ^ x >> 16


def _fmix32_tensor(x: Tensor) -> Tensor:
    """`_fmix32` on int32, whose products wrap as unsigned ones do. torch cannot shift uint32."""
    x = _logical_shift(x, 16).bitwise_xor_(x).mul_(_to_int32(MURMUR_MULTIPLIERS[0]))
    x = _logical_shift(x, 13).bitwise_xor_(x).mul_(_to_int32(MURMUR_MULTIPLIERS[1]))
    return _logical_shift(x, 16).bitwise_xor_(x)


def _logical_shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits).bitwise_and_(_MASK >> bits)


def _to_int32(value: int) -> int:
    return value - (value >> 31 << 32)


@cache
def _hashed_counters(vocab_size: int, device: torch.device) -> Tensor:
    return _fmix32_tensor(torch.arange(vocab_size, dtype=torch.int32, device=device))
