"""The torch path's random numbers, inside a kernel."""

import triton
import triton.language as tl

from foretell.kernels import noise

SPARE = tl.constexpr(noise.SPARE)
_FIRST, _SECOND = map(tl.constexpr, noise.MULTIPLIERS)
_BELOW_ONE = tl.constexpr(noise.BELOW_ONE)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 13)) * _SECOND
    return x ^ (x >> 16)


@triton.jit
def bits(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    return _mix(_mix(tl.cast(counter, tl.uint32)) ^ key)


@triton.jit
def uniform(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    return (bits(key, counter) >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def gumbel(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    u = tl.minimum(((bits(key, tokens) >> 1).to(tl.float32) + 0.5) * 2.0**-31, _BELOW_ONE)
    # -log1p(-u), by its series where 1 - u would round away the digits that matter.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))
