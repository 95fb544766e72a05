"""`foretell train policy`: a small policy, trained from scratch on demonstrations, and its evaluation."""

import logging
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from foretell.api.errors import OptionError
from foretell.training.loop import Hyperparameters, Validation, autocast, fit
from foretell.training.run import Result, Run
from foretell.training.vla.dataset import HORIZON, Dataset
from foretell.vla.policy import BINS
from foretell.vla.small import KIND, PolicyConfig, PolicyNetwork, normalize_instruction, resize_images

logger = logging.getLogger(__name__)

HPARAMS = Hyperparameters(epochs=10, batch_size=64, lr=4e-3, weight_decay=0.05)
QUICK_PASSES = 2  # of Jacobi iteration, when held-out error is measured during training
_MIN_STEPS = 2000  # so that a small dataset gets more epochs
_MAX_BATCH_TOKENS = 2048  # so that longer chunks come in smaller batches, and a step takes as long
_ABSOLUTE_TOKEN_NOISE = 1.0
_DISTANCE_WEIGHT = 0.2  # for each bin
_TOKEN_NOISE = 0.6  # the share of input action tokens that are replaced by another row's
_LABEL_SIGMAS = (2.0, 16.0)  # in bins. Label smoothing teaches it that near bins are near actions.
_PRUNE_EVERY = 8  # steps, of which one drops some visual tokens, as `keep_visual` does
_BRIGHTNESS_JITTER = 0.1
_EVAL_BATCH_SIZE = 128


class Batch(NamedTuple):
    pixels: Tensor
    words: Tensor
    states: Tensor
    tokens: Tensor
    """[rows, horizon * action size]: the demonstrated action chunk."""
    initial_guess: Tensor
    """Like `tokens`. Jacobi iteration starts from it."""

    def select(self, rows: Tensor | list[int], device: torch.device) -> "Batch":
        return Batch(*(column[rows].to(device) for column in self))


def train(run: Run) -> Result:
    if run.model.model is not None:
        raise OptionError("a policy is trained from nothing, so it takes no model")
    device, dataset = run.backend("fp32").device, Dataset(run, run.horizon or HORIZON, resize_images)
    config, rows = _new_config(dataset), dataset.train_rows
    data = encode(dataset, config)
    logger.info("Training on %d frames", len(rows))
    torch.manual_seed(run.seed)
    network, labels = PolicyNetwork(config).to(device), _smoothed_labels().to(device)
    hparams = HPARAMS._replace(batch_size=min(HPARAMS.batch_size, _MAX_BATCH_TOKENS // len(network.slots)))
    epochs = max(HPARAMS.epochs, _MIN_STEPS * hparams.batch_size // len(rows))
    batches = run.batches(rows, hparams._replace(epochs=epochs))
    absolute = torch.from_numpy(config.space.profile.is_absolute).repeat(config.horizon).to(device)
    noise = torch.where(absolute, _ABSOLUTE_TOKEN_NOISE, _TOKEN_NOISE)
    bins = torch.arange(BINS, device=device)

    def loss_fn(step: int) -> Tensor:
        batch = data.select(batches[step], device)
        with autocast(device):
            prompt = _augmented_prompt(network, batch, prune=step % _PRUNE_EVERY == 0)
            # A policy that can copy its last action ignores the camera. VLA-0 masks its actions likewise.
            noisy = torch.rand_like(batch.tokens, dtype=torch.float32) < noise
            logits = network(prompt, torch.where(noisy, batch.tokens.roll(1, 0), batch.tokens))
        loss = functional.cross_entropy(logits.flatten(0, 1), labels[batch.tokens.flatten()])
        if absolute.any():
            # The likeliest move of an arm is none. The expected distance is least at the median move instead.
            distances = (logits.softmax(2) * (bins - batch.tokens[..., None]).abs()).sum(2)
            loss = loss + _DISTANCE_WEIGHT * (distances * absolute).mean()
        return loss

    def held_out_error() -> float:
        _, iterates, _ = jacobi_trajectories(network, data, dataset.val_rows, QUICK_PASSES)
        return dataset.error(config.space, dataset.val_rows, iterates[:, -1])

    def save_best(error: float) -> None:
        run.save_best(KIND, "", asdict(config), network.state_dict(), result={"error": round(error, 4)})

    convolutions = [param for param in network.senses.convolutions.parameters() if param.dim() > 1]
    muon_params = [*network.blocks.parameters(), *convolutions, network.senses.project.weight]
    fit(
        network,
        loss_fn,
        len(batches),
        hparams,
        run.seed,
        run.state_path(KIND, dataset.identity, config),
        muon_params,
        minutes=run.minutes,
        validation=Validation(held_out_error, save_best),
    )
    result = {"moments": len(rows), **evaluate(network, config, dataset, data)}
    run.save(KIND, "", asdict(config), network.state_dict(), result=result)
    return result


def _new_config(dataset: Dataset) -> PolicyConfig:
    """The configuration of a new policy for this data, with the statistics that normalize it."""
    (_, horizon, size), deviation = dataset.actions.shape, dataset.states.std(0)
    if horizon * size > _MAX_BATCH_TOKENS:
        raise OptionError(
            f"with actions of {size} values, the horizon is at most {_MAX_BATCH_TOKENS // size}"
        )
    return PolicyConfig(
        cameras=dataset.cameras,
        instructions=sorted(set(map(normalize_instruction, dataset.instructions))),
        state_mean=dataset.states.mean(0).tolist(),
        state_deviation=np.where(deviation > 1e-6, deviation, 1).tolist(),
        horizon=horizon,
        **dataset.action_settings(),
    )


def encode(dataset: Dataset, config: PolicyConfig) -> Batch:
    """All rows, tokenized and normalized for a small policy."""
    found = dataset.cameras, dataset.states.shape[1], dataset.actions.shape[2]
    if found != (expected := (list(config.cameras), len(config.state_mean), len(config.low))):
        raise OptionError(
            "the data has the cameras {}, {} values of state and {} of action; ".format(*found)
            + "the policy has {}, {} and {}".format(*expected)
        )
    words = torch.tensor([config.tokenize(text) for text in dataset.instructions])[dataset.instruction_ids]
    states = torch.from_numpy(config.standardize(dataset.states)).float()
    return Batch(dataset.pixels, words, states, *dataset.tokenize(config.space))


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
def jacobi_trajectories(
    network: PolicyNetwork, data: Batch, rows: list[int], max_passes: int | None = None
) -> tuple[Tensor, ...]:
    """Run batched Jacobi iteration to the fixed point, and return three tensors.

    - The prompts: [rows, length, width].
    - The iterates: uint8 [rows, 1 + passes, tokens], from the initial guess. The fixed point fills the rest.
    - The passes that changed the iterate: [rows]. Decoding needs one more, to see that it has converged.
    """
    device, length, parts = network.slots.device, max_passes or data.tokens.shape[1], []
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


def evaluate(network: PolicyNetwork, config: PolicyConfig, dataset: Dataset, data: Batch) -> Result:
    rows = dataset.val_rows
    _, iterates, passes = jacobi_trajectories(network, data, rows)
    early = dataset.error(config.space, rows, iterates[:, min(2, iterates.shape[1] - 1)])
    return dataset.report(config.space, rows, iterates[:, -1]) | {
        "error_after_two_passes": round(early, 4),
        "passes": round(passes.float().mean().item() + 1, 2),
    }
