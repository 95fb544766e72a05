"""SmoothQuant (arXiv:2211.10438) for a decoder's int8 layers.

A few input channels of these layers are far larger than the rest, and multiply the rounding errors of the
weights. Smoothing divides such a channel and multiplies its weights, which leaves the product alone. Unlike
in the paper, the scales come from root mean squares, and from a few tokens at load rather than a corpus.
"""

import torch
from torch import Tensor

from foretell.kernels import LinearWeights, Norm

_ENERGY_FLOOR = 0.25  # of the mean: a channel that is small during calibration may not be so in real text
_SAMPLED_ROWS = 4096


def smooth_norm(layer: LinearWeights, x: Tensor) -> LinearWeights:
    """Fold the division into the layer's RMS norm. `x` is the calibration input of that norm."""
    assert layer.norm is not None and layer.norm.bias is None
    norm = layer.norm.to(x.device, x.dtype)
    scales = _scales(layer.weight, norm(x))
    return _scale_inputs(layer, scales)._replace(norm=Norm(norm.weight / scales, None, norm.eps))


def smooth_mlp(gate_up: LinearWeights, down: LinearWeights, x: Tensor) -> tuple[LinearWeights, LinearWeights]:
    """Fold the division into the up projection. `x` is the calibration input of the down projection."""
    scales = _scales(down.weight, x)
    divisors = torch.cat([torch.ones_like(scales), scales])
    bias = None if gate_up.bias is None else gate_up.bias / divisors
    gate_up = gate_up._replace(weight=gate_up.weight / divisors[:, None], bias=bias)
    return gate_up, _scale_inputs(down, scales)


def _scale_inputs(layer: LinearWeights, scales: Tensor) -> LinearWeights:
    """The layer for inputs that were divided by `scales`."""
    if (rounding := layer.rounding) is not None and rounding.samples is not None:
        rounding = rounding._replace(samples=rounding.samples / scales)
    return layer._replace(weight=layer.weight * scales, rounding=rounding)


def _scales(weight: Tensor, x: Tensor) -> Tensor:
    """[in_features]. They minimise |x / scales| |weight * scales|, to which the error is proportional."""
    input_energy = _relative(x.square()).mean(0) + _ENERGY_FLOOR
    weight_energy = _relative(weight[:: max(len(weight) // _SAMPLED_ROWS, 1)].float().square().mean(0)) + 1e-3
    return (input_energy / weight_energy).pow(0.25).to(weight.dtype)


def _relative(energies: Tensor) -> Tensor:
    return energies / energies.mean(-1, keepdim=True).clamp_min(1e-30)
