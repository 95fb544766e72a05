"""Rounding weights to int8 with a scale for each block of 64, for `block_scales.h`.

As in GPTQ (arXiv:2210.17323), later columns make up for the error that earlier ones cause on sample inputs.
Unlike there, a whole block is rounded at once, at the best of a few scales. There are also far fewer samples
than columns, so the Hessian is never formed: what is carried forward is the error on each sample.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import normalize

from foretell.kernels.torch.linear import HADAMARD_SIZE, hadamard_transform

_LEVELS = 127  # on each side of zero
_DAMPING = 2.0  # of the Hessian's mean diagonal, since few samples leave most directions unseen
_SCALE_STEPS = (-1, 0, 1, 2)  # tried around the scale at which a block's largest weight just fits
_LARGEST_BLOCK_SCALE = 250  # of 255, so that compensation has room to raise a weight


@contextmanager
def single_threaded() -> Iterator[None]:
    """Calibration runs on one thread, so that the last bits of its results do not depend on `threads`."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@single_threaded()
def quantize_blocks(weight: Tensor, samples: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """int8 [outputs, padded inputs], uint8 block scales [outputs, blocks] and fp32 row scales [outputs].

    Their product is the weight for a rotated input. `samples` are inputs of the matmul, [samples, inputs].
    """
    rotated = hadamard_transform(weight.float())
    row_scales = rotated.abs().amax(1).clamp_min(1e-20) / (_LEVELS * _LARGEST_BLOCK_SCALE)
    blocks = torch.split(rotated.div_(row_scales[:, None]), HADAMARD_SIZE, 1)
    depth = rotated.shape[1]
    x = torch.zeros(0, depth) if samples is None else normalize(hadamard_transform(samples.float()))
    x = x * (depth / max(len(x), 1) / _DAMPING) ** 0.5  # now the Hessian is I + x.T @ x

    gram = torch.eye(len(x)) + x @ x.T  # over the columns that are not yet rounded
    errors = torch.zeros(len(weight), len(x))  # of the columns that are, on each sample
    rounded, block_scales = [], []
    for block, inputs in zip(blocks, x.split(HADAMARD_SIZE, 1), strict=True):
        gram -= inputs @ inputs.T
        # What later blocks cannot make up for: the Hessian of this one, by the Woodbury identity.
        solved = torch.cholesky_solve(inputs, torch.linalg.cholesky(gram))
        hessian = torch.eye(HADAMARD_SIZE) + inputs.T @ solved
        target = torch.addmm(block, errors, solved @ torch.linalg.inv(hessian), alpha=-1)
        integers, scales = _round_at_best_scale(target, torch.linalg.cholesky(hessian))
        errors.addmm_(integers * scales - block, inputs.T)
        rounded.append(integers.to(torch.int8))
        block_scales.append(scales.to(torch.uint8))
    return torch.cat(rounded, 1), torch.cat(block_scales, 1), row_scales / HADAMARD_SIZE


def _round_at_best_scale(block: Tensor, metric: Tensor) -> tuple[Tensor, Tensor]:
    """Integers [outputs, 64] and whole scales [outputs, 1], for the least norm of `error @ metric`."""
    fitting = block.abs().amax(1, keepdim=True).div_(_LEVELS).round_()
    scales = torch.cat([fitting + step for step in _SCALE_STEPS], 1).clamp_(1, 255)
    costs = []
    for scale in torch.split(scales, 1, 1):
        error = (block / scale).round_().clamp_(-_LEVELS - 1, _LEVELS).mul_(scale).sub_(block)
        costs.append(torch.linalg.vector_norm(error @ metric, dim=1))
    best = scales.gather(1, torch.stack(costs, 1).argmin(1, keepdim=True))
    return (block / best).round_().clamp_(-_LEVELS - 1, _LEVELS), best
