"""The random numbers of `foretell.kernels.rng`, inside a kernel."""

import triton
import triton.language as tl

from foretell.kernels import rng

AUX_COUNTER = tl.constexpr(rng.AUX_COUNTER)
_MURMUR_1, _MURMUR_2 = map(tl.constexpr, rng.MURMUR_MULTIPLIERS)
_BELOW_ONE = tl.constexpr(rng.BELOW_ONE)


@triton.jit
def _fmix32(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MURMUR_1
    x = (x ^ (x >> 13)) * _MURMUR_2
    return x ^ (x >> 16)


@triton.jit
def random_bits(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    return _fmix32(_fmix32(tl.cast(counter, tl.uint32)) ^ key)


@triton.jit
def uniform(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    return (random_bits(key, counter) >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def gumbel(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    u = tl.minimum(((random_bits(key, tokens) >> 1).to(tl.float32) + 0.5) * 2.0**-31, _BELOW_ONE)
    # -log1p(-u), by its series where 1 - u would round away the digits that matter.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))
