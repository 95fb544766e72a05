"""Linear layers before they are packed, and their balancing for int8.

A few input columns of a decoder's layers are far larger than the rest, and multiply the rounding errors of
the weights. SmoothQuant (arXiv:2211.10438) divides such a column and multiplies its weights, which leaves the
product alone. Unlike there, the sizes are root mean squares, and come from a probe at load and not a corpus.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from foretell.kernels import Activation, Backend, Linear, Norm

_FLOOR = 0.25  # of the mean energy: a column that is quiet in the probe may not be so in real text
_SAMPLED_ROWS = 4096


@dataclass(frozen=True)
class Projection:
    weight: Tensor
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation | None = None

    def pack(self, backend: Backend) -> Linear:
        return backend.linear(self.weight, self.bias, self.norm, self.activation)


def balance_normed(layer: Projection, x: Tensor) -> Projection:
    """The layer's RMS norm does the dividing. `x` is the probe before that norm."""
    if layer.norm is None or layer.norm.bias is not None:
        raise ValueError("the layer has no RMS norm")
    norm = layer.norm.to(x.device, x.dtype)
    factors = _factors(layer.weight, norm(x))
    return replace(layer, weight=layer.weight * factors, norm=replace(norm, weight=norm.weight / factors))


def balance_gated(up: Projection, down: Projection, x: Tensor) -> tuple[Projection, Projection]:
    """The ungated half of `up` does the dividing. `x` is the probe between the two."""
    factors = _factors(down.weight, x)
    divisors = torch.cat([torch.ones_like(factors), factors])
    bias = None if up.bias is None else up.bias / divisors
    up = replace(up, weight=up.weight / divisors[:, None], bias=bias)
    return up, replace(down, weight=down.weight * factors)


@contextmanager
def one_thread() -> Iterator[None]:
    """So that the last bits of the factors, and with them the model's output, do not depend on `threads`."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _factors(weight: Tensor, x: Tensor) -> Tensor:
    """[inputs], in the weight's type. They minimise |x / factors| |weight * factors|, as the error grows."""
    columns = weight[:: max(len(weight) // _SAMPLED_ROWS, 1)].float().square().mean(0)
    return ((_relative(x.square()).mean(0) + _FLOOR) / (_relative(columns) + 1e-3)).pow(0.25).to(weight.dtype)


def _relative(energies: Tensor) -> Tensor:
    return energies / energies.mean(-1, keepdim=True).clamp_min(1e-30)
