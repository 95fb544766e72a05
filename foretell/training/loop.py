"""The training loop, its optimizers and its precision. An interrupted run resumes where it stopped."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from foretell.api.errors import ModelError
from foretell.models.weights import save_tensors
from foretell.training.data import Tensors, group_by_prefix

logger = logging.getLogger(__name__)

_SAVE_SECONDS = 60.0
_FIRST_SAVE_SECONDS = 15.0  # with validation, so that a run that is stopped early leaves weights too
_WARMUP = 0.05  # the share of the steps over which the learning rate rises
_MUON_MOMENTUM, _NEWTON_SCHULZ_STEPS = 0.9, 4
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ADAMW_RMS = 0.2  # of a typical AdamW update. Muon's are scaled to match, so that both use one learning rate.


class Hyperparameters(NamedTuple):
    epochs: int
    batch_size: int
    lr: float
    weight_decay: float = 0.0


class Validation(NamedTuple):
    error: Callable[[], float]
    """Measures the model as it is now, on held-out data."""
    save: Callable[[float], None]
    """Is called with each error that is the lowest so far, while the model has those weights."""


def fit(
    model: nn.Module,
    loss_fn: Callable[[int], Tensor],
    steps: int,
    hparams: Hyperparameters,
    seed: int,
    state_path: Path,
    muon_params: Sequence[Tensor] = (),
    *,
    minutes: float | None = None,
    validation: Validation | None = None,
) -> None:
    """Train `muon_params` with Muon and the rest with AdamW, with linear warm-up and linear decay.

    `loss_fn(step)` must depend only on the step and on torch's generator, which is seeded for each step. A
    run that resumes from `state_path` then ends with the same weights as an uninterrupted one.

    With `minutes`, the schedule follows the clock if that is ahead of the steps, so the run ends in time and
    with its learning rate decayed. With `validation`, the model ends with the best weights measured.
    """
    params = [param for param in model.parameters() if param.requires_grad]
    matrices = [param for param in params if param.dim() > 1 and param not in set(muon_params)]
    groups = [
        {"params": matrices, "weight_decay": hparams.weight_decay},
        {"params": [param for param in params if param.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizers: dict[str, Optimizer] = {"adam": AdamW(groups, hparams.lr, betas=(0.9, 0.98), fused=True)}
    if muon_params:
        optimizers["muon"] = Muon(muon_params, {"lr": hparams.lr, "weight_decay": hparams.weight_decay})
    progress = _load_state(model, optimizers, state_path) if state_path.exists() else _Progress()
    if validation is not None and progress.best:  # The output of the run that stopped may be gone.
        latest = _snapshot(model)
        model.load_state_dict(progress.best, strict=False)
        validation.save(progress.best_error)
        model.load_state_dict(latest, strict=False)
    model.train()
    saved, losses, limit = time.monotonic(), [], 60 * (minutes or math.inf)
    began = saved - progress.seconds
    while (step := progress.step) < steps and progress.seconds < limit:
        torch.manual_seed((seed * 0x9E3779B1 + step) % 2**32)  # The CPU's generator reads 32 bits.
        loss = loss_fn(step)
        losses.append(loss.item())
        if not math.isfinite(losses[-1]):
            raise ModelError(f"training diverged at step {step}")
        model.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(params, 1.0)
        done = max(step / steps, progress.seconds / limit)
        lr = hparams.lr * min((done + 1 / steps) / _WARMUP, (1 - done) / (1 - _WARMUP), 1)
        for optimizer in optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
        progress.step, progress.seconds = step + 1, time.monotonic() - began
        interval = _FIRST_SAVE_SECONDS if validation and not progress.best else _SAVE_SECONDS
        if time.monotonic() - saved > interval or progress.step == steps or progress.seconds >= limit:
            clock = f" in {progress.seconds / 60:.1f} of {minutes:g} minutes" if minutes else f" of {steps}"
            logger.info("Step %d%s, loss %.3f", progress.step, clock, sum(losses) / len(losses))
            if validation is not None:
                _validate(model, validation, progress)
            _save_state(model, optimizers, progress, state_path)
            saved, losses = time.monotonic(), []
    model.load_state_dict(progress.best, strict=False)
    model.eval()


@dataclass
class _Progress:
    step: int = 0
    seconds: float = 0.0
    best_error: float = math.inf
    best: Tensors = field(default_factory=dict)
    """The trained parameters that had that error."""


def _snapshot(model: nn.Module) -> Tensors:
    return {name: param.detach().clone() for name, param in model.named_parameters() if param.requires_grad}


def _validate(model: nn.Module, validation: Validation, progress: _Progress) -> None:
    model.eval()
    logger.info("Held-out error %.4f", error := validation.error())
    if error <= progress.best_error:
        progress.best_error, progress.best = error, _snapshot(model)
        validation.save(error)
    model.train()


def _save_state(model: nn.Module, optimizers: dict[str, Optimizer], progress: _Progress, path: Path) -> None:
    tensors = {"step": torch.tensor(progress.step), **model.state_dict(prefix="model.")}
    tensors["progress"] = torch.tensor([progress.seconds, progress.best_error], dtype=torch.float64)
    tensors |= {f"best.{name}": tensor for name, tensor in progress.best.items()}
    for kind, optimizer in optimizers.items():
        for index, moments in optimizer.state_dict()["state"].items():
            tensors |= {f"{kind}.{index}.{name}": tensor for name, tensor in moments.items()}
    save_tensors(path, tensors)


def _load_state(model: nn.Module, optimizers: dict[str, Optimizer], path: Path) -> _Progress:
    tensors = load_file(path)
    step, parts = int(tensors["step"]), group_by_prefix(tensors)
    model.load_state_dict(parts["model"])
    for kind, optimizer in optimizers.items():
        state = {int(index): moments for index, moments in group_by_prefix(parts[kind]).items()}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    logger.info("Resuming from step %d", step)
    seconds, best_error = tensors["progress"].tolist() if "progress" in tensors else (0.0, math.inf)
    return _Progress(step, seconds, best_error, parts["best"])


class Muon(Optimizer):
    """Muon (Jordan et al., 2024), which orthogonalizes each update so that weak directions learn as fast.

    torch's own Muon always multiplies in bf16, which most CPUs can only emulate.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for param in group["params"]:
            if param.grad is None:
                continue
            if not (state := self.state[param]):
                state["momentum"] = torch.zeros_like(param)
            momentum = state["momentum"].lerp_(param.grad, 1 - _MUON_MOMENTUM)
            update = _newton_schulz(param.grad.lerp(momentum, _MUON_MOMENTUM).flatten(1))
            param.mul_(1 - group["lr"] * group["weight_decay"])
            param.sub_(update.reshape(param.shape), alpha=group["lr"] * _ADAMW_RMS * max(update.shape) ** 0.5)


def _newton_schulz(matrix: Tensor) -> Tensor:
    """Approximate the nearest orthogonal matrix, by driving every singular value towards 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _newton_schulz(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x: Tensor = (matrix / matrix.norm().clamp_min(1e-12)).to(matmul_dtype(matrix.device))
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def matmul_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware has it. Emulated bf16 is many times slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=matmul_dtype(device) is torch.bfloat16)
