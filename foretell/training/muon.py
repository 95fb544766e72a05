"""Muon (Jordan et al., 2024). torch's own always multiplies in bf16, which most CPUs can only emulate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foretell.training.precision import matmul_type

_MOMENTUM, _ITERATIONS = 0.9, 4
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)  # drives every singular value towards 1
_ADAM_SIZE = 0.2  # the root mean square of AdamW's steps, so that the two can share a rate


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonal matrix nearest to the momentum, so that weak directions learn as fast."""

    def __init__(self, matrices: Sequence[Tensor], rate: float, decay: float) -> None:
        super().__init__(matrices, {"lr": rate, "weight_decay": decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in group["params"]:
            if matrix.grad is None:
                continue
            if not (state := self.state[matrix]):
                state["momentum"] = torch.zeros_like(matrix)
            momentum = state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
            update = _orthogonalise(matrix.grad.lerp(momentum, _MOMENTUM).flatten(1))
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.sub_(
                update.reshape(matrix.shape), alpha=group["lr"] * _ADAM_SIZE * max(update.shape) ** 0.5
            )


def _orthogonalise(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    a, b, c = _POLYNOMIAL
    x: Tensor = (matrix / matrix.norm().clamp_min(1e-12)).to(matmul_type(matrix.device))
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
