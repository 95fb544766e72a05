"""`foretell train policy`: a small policy from demonstrations."""

import logging
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foretell.api.errors import OptionError
from foretell.kernels import select_backend
from foretell.models.weights import Weights
from foretell.training.loop import fit, schedule
from foretell.training.precision import matmul_type
from foretell.training.run import Run
from foretell.training.vla.examples import Batch, Examples
from foretell.training.vla.jacobi import assess
from foretell.vla.policy import BINS
from foretell.vla.small import KIND, PolicyNetwork

logger = logging.getLogger(__name__)

EPOCHS, _BATCH, _RATE, _DECAY = 10, 64, 4e-3, 0.05
_LEAST_STEPS = 2000  # so that a few demonstrations get more epochs
_REPLACED = 0.6  # of the action tokens that it reads, the share that are another moment's
_BLURS = (2.0, 16.0)  # bins. Smooth labels teach it that near bins are near actions.
_THIN_EVERY = 8  # steps, of which one has fewer visual tokens, as under `keep_visual`
_GAIN = 0.1


def train(run: Run) -> dict[str, Any]:
    """Write the policy to `run.output`, and return what was measured on episodes kept out of training."""
    if run.model.model is not None:
        raise OptionError("a policy is trained from nothing, so it takes no model")
    backend = select_backend(run.model.device, "fp32", run.model.threads)
    backend.claim_threads()
    examples, device = Examples(run), backend.device
    shape = examples.shape()
    data = examples.encode(shape)
    logger.info("Training on %d moments", len(examples.trained))
    torch.manual_seed(run.seed)
    network, labels = PolicyNetwork(shape).to(device), _labels().to(device)
    epochs = run.epochs or max(EPOCHS, _LEAST_STEPS * _BATCH // len(examples.trained))
    batches = schedule(examples.trained, epochs, _BATCH, run.seed)

    def loss(step: int) -> Tensor:
        batch = data.take(batches[step], device)
        with torch.autocast(device.type, torch.bfloat16, matmul_type(device) is torch.bfloat16):
            logits = network(_prompt(network, batch, thin=step % _THIN_EVERY == 0), _corrupt(batch.tokens))
        return functional.cross_entropy(logits.flatten(0, 1), labels[batch.tokens.flatten()])

    state = run.state(KIND, examples.identity, shape)
    fit(
        network,
        loss,
        steps=len(batches),
        rate=_RATE,
        decay=_DECAY,
        seed=run.seed,
        state=state,
        orthogonal=network.matrices(),
    )
    result = {"moments": len(examples.trained), **assess(network, data, examples.held_out)}
    Weights(KIND, "", asdict(shape), {"data": run.credit, "result": result}, network.state_dict()).save(
        run.output
    )
    return result


def _labels() -> Tensor:
    """[BINS, BINS]: for each bin, itself and two blurs of it."""
    distances = (torch.arange(BINS) - torch.arange(BINS)[:, None]).float()
    blurs = [(-0.5 * (distances / blur) ** 2).softmax(1) for blur in _BLURS]
    return torch.stack([torch.eye(BINS), *blurs]).mean(0)


def _prompt(network: PolicyNetwork, batch: Batch, *, thin: bool) -> Tensor:
    gains = 1 + _GAIN * (2 * torch.rand(len(batch.pixels), 1, 1, 1, 1) - 1)
    words, visual, state = network.senses(
        batch.pixels * gains.to(batch.pixels.device), batch.words, batch.states
    )
    if thin:
        count = visual.shape[1]
        visual = visual[:, torch.randperm(count)[: int(torch.randint(count // 3, count, ()))].sort().values]
    return torch.cat([words, visual, state], 1)


def _corrupt(tokens: Tensor) -> Tensor:
    """A policy that can copy its last action stops looking. VLA-0 masks its action text likewise."""
    return torch.where(torch.rand_like(tokens, dtype=torch.float32) < _REPLACED, tokens.roll(1, 0), tokens)
