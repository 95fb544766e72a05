"""`foretell train policy`: a small policy, trained from scratch on demonstrations, and its evaluation."""

import logging
from dataclasses import asdict

import torch
from torch import Tensor
from torch.nn import functional

from foretell.api.errors import OptionError
from foretell.training.loop import Hyperparameters, autocast, fit
from foretell.training.run import Result, Run
from foretell.training.vla.dataset import Batch, Dataset
from foretell.vla.policy import BINS
from foretell.vla.small import KIND, PolicyNetwork

logger = logging.getLogger(__name__)

HPARAMS = Hyperparameters(epochs=10, batch_size=64, lr=4e-3, weight_decay=0.05)
_MIN_STEPS = 2000  # so that a small dataset gets more epochs
_TOKEN_NOISE = 0.6  # the share of input action tokens that are replaced by another row's
_LABEL_SIGMAS = (2.0, 16.0)  # in bins. Label smoothing teaches it that near bins are near actions.
_PRUNE_EVERY = 8  # steps, of which one drops some visual tokens, as `keep_visual` does
_BRIGHTNESS_JITTER = 0.1
_EVAL_BATCH_SIZE = 128


def train(run: Run) -> Result:
    if run.model.model is not None:
        raise OptionError("a policy is trained from nothing, so it takes no model")
    device, dataset = run.backend("fp32").device, Dataset(run)
    config, rows = dataset.policy_config(), dataset.train_rows
    data = dataset.encode(config)
    logger.info("Training on %d frames", len(rows))
    torch.manual_seed(run.seed)
    network, labels = PolicyNetwork(config).to(device), _smoothed_labels().to(device)
    epochs = max(HPARAMS.epochs, _MIN_STEPS * HPARAMS.batch_size // len(rows))
    batches = run.batches(rows, HPARAMS._replace(epochs=epochs))

    def loss_fn(step: int) -> Tensor:
        batch = data.select(batches[step], device)
        with autocast(device):
            prompt = _augmented_prompt(network, batch, prune=step % _PRUNE_EVERY == 0)
            # A policy that can copy its last action ignores the camera. VLA-0 masks its actions likewise.
            noisy = torch.rand_like(batch.tokens, dtype=torch.float32) < _TOKEN_NOISE
            logits = network(prompt, torch.where(noisy, batch.tokens.roll(1, 0), batch.tokens))
        return functional.cross_entropy(logits.flatten(0, 1), labels[batch.tokens.flatten()])

    convolutions = [param for param in network.senses.convolutions.parameters() if param.dim() > 1]
    muon_params = [*network.blocks.parameters(), *convolutions, network.senses.project.weight]
    state_path = run.state_path(KIND, dataset.identity, config)
    fit(network, loss_fn, len(batches), HPARAMS, run.seed, state_path, muon_params)
    result = {"moments": len(rows), **evaluate(network, data, dataset.val_rows)}
    run.save(KIND, "", asdict(config), network.state_dict(), result=result)
    return result


def _smoothed_labels() -> Tensor:
    """[BINS, BINS]: for each bin, the mean of its one-hot label and of Gaussians around it."""
    distances = (torch.arange(BINS) - torch.arange(BINS)[:, None]).float()
    gaussians = [(-0.5 * (distances / sigma) ** 2).softmax(1) for sigma in _LABEL_SIGMAS]
    return torch.stack([torch.eye(BINS), *gaussians]).mean(0)


def _augmented_prompt(network: PolicyNetwork, batch: Batch, *, prune: bool) -> Tensor:
    gains = 1 + _BRIGHTNESS_JITTER * (2 * torch.rand(len(batch.pixels), 1, 1, 1, 1) - 1)
    pixels = batch.pixels * gains.to(batch.pixels.device)
    words, visual, state = network.senses(pixels, batch.words, batch.states)
    if prune:
        count = visual.shape[1]
        visual = visual[:, torch.randperm(count)[: int(torch.randint(count // 3, count, ()))].sort().values]
    return torch.cat([words, visual, state], 1)


@torch.no_grad()
def jacobi_trajectories(network: PolicyNetwork, data: Batch, rows: list[int]) -> tuple[Tensor, ...]:
    """Run batched Jacobi iteration to the fixed point, and return three tensors.

    - The prompts: [rows, length, width].
    - The iterates: uint8 [rows, 1 + tokens, tokens], from the initial guess. The fixed point fills the rest.
    - The passes that changed the iterate: [rows]. Decoding needs one more, to see that it has converged.
    """
    device, length, parts = network.slots.device, data.tokens.shape[1], []
    for start in range(0, len(rows), _EVAL_BATCH_SIZE):
        batch = data.select(rows[start : start + _EVAL_BATCH_SIZE], device)
        prompts = torch.cat(network.senses(batch.pixels, batch.words, batch.states), 1)
        iterates = batch.initial_guess.to(torch.uint8)[:, None].repeat(1, length + 1, 1)
        active, passes = torch.arange(len(prompts), device=device), torch.zeros_like(batch.tokens[:, 0])
        for step in range(length):
            before = iterates[active, step].long()
            after = network(prompts[active], before).argmax(2)
            iterates[active, step + 1 :] = after.to(torch.uint8)[:, None]
            if not len(active := active[(after != before).any(1)]):
                break
            passes[active] += 1
        parts.append((prompts.cpu(), iterates.cpu(), passes.cpu()))
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def evaluate(network: PolicyNetwork, data: Batch, rows: list[int]) -> Result:
    """An error is the mean absolute distance from the demonstrated actions, as a share of their range."""
    _, iterates, passes = jacobi_trajectories(network, data, rows)
    early, converged = ((iterates[:, step] - data.tokens[rows]).abs().float().mean() for step in (2, -1))
    return {
        "held_out_moments": len(rows),
        "error": round(converged.item() / BINS, 4),
        "error_after_two_passes": round(early.item() / BINS, 4),
        "passes": round(passes.float().mean().item() + 1, 2),
    }
