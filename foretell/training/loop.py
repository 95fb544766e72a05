"""The training loop. It resumes where an interrupted run stopped."""

import logging
import math
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from foretell.api.errors import ModelError
from foretell.media.output import write_atomically
from foretell.training.muon import Muon

logger = logging.getLogger(__name__)

_SAVE_SECONDS = 60.0
_WARM_UP = 0.05


def schedule(examples: Sequence[int], epochs: int, size: int, seed: int) -> list[list[int]]:
    """Every step's examples."""
    generator = random.Random(seed)
    order = [example for _ in range(epochs) for example in generator.sample(examples, len(examples))]
    return [order[first : first + size] for first in range(0, len(order), size)]


def fit(
    model: nn.Module,
    loss: Callable[[int], Tensor],
    *,
    steps: int,
    rate: float,
    decay: float,
    seed: int,
    state: Path,
    orthogonal: Sequence[Tensor] = (),
) -> None:
    """AdamW, with a rate that rises and then falls in straight lines. `orthogonal` matrices get Muon.

    `loss(step)` must depend on the step and torch's generator alone, which is seeded for each step: a resumed
    run then ends with the weights of an unbroken one. The name of `state` must change with the data and the
    settings, since a run resumes from that file.
    """
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1 and p not in set(orthogonal)], "weight_decay": decay},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizers: dict[str, Optimizer] = {"adam": AdamW(groups, lr=rate, betas=(0.9, 0.98), fused=True)}
    if orthogonal:
        optimizers["muon"] = Muon(orthogonal, rate, decay)
    first = _restore(model, optimizers, state) if state.exists() else 0
    model.train()
    saved, losses = time.monotonic(), []
    for step in range(first, steps):
        torch.manual_seed((seed * 0x9E3779B1 + step) % 2**32)  # The CPU's generator reads 32 bits.
        for group in (group for optimizer in optimizers.values() for group in optimizer.param_groups):
            group["lr"] = rate * min((step + 1) / (_WARM_UP * steps), (1 - step / steps) / (1 - _WARM_UP), 1)
        value = loss(step)
        losses.append(value.item())
        if not math.isfinite(losses[-1]):
            raise ModelError(f"training diverged at step {step}")
        model.zero_grad()
        value.backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(trained, 1.0)
        for optimizer in optimizers.values():
            optimizer.step()
        if time.monotonic() - saved > _SAVE_SECONDS or step + 1 == steps:
            _store(model, optimizers, step + 1, state)
            logger.info("Step %d of %d, loss %.3f", step + 1, steps, sum(losses) / len(losses))
            saved, losses = time.monotonic(), []
    model.eval()


def _store(model: nn.Module, optimizers: dict[str, Optimizer], step: int, path: Path) -> None:
    tensors = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    for kind, optimizer in optimizers.items():
        for index, moments in optimizer.state_dict()["state"].items():
            tensors |= {f"{kind}.{index}.{name}": tensor for name, tensor in moments.items()}
    tensors["step"] = torch.tensor(step)
    write_atomically(path, save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}))


def _restore(model: nn.Module, optimizers: dict[str, Optimizer], path: Path) -> int:
    tensors = load_file(path)
    step = int(tensors.pop("step"))
    weights: dict[str, Tensor] = {}
    moments: dict[str, dict[int, dict[str, Tensor]]] = {kind: {} for kind in optimizers}
    for key, tensor in tensors.items():
        part, _, name = key.partition(".")
        if part == "model":
            weights[name] = tensor
        else:
            index, _, name = name.partition(".")
            moments[part].setdefault(int(index), {})[name] = tensor
    model.load_state_dict(weights)
    for kind, optimizer in optimizers.items():
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments[kind]})
    logger.info("Resuming from step %d", step)
    return step
