"""What the recipes do with any policy in training: its loss, its Jacobi iteration and its evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.api.errors import OptionError
from foretell.training.loop import Validation
from foretell.training.run import Result, Run
from foretell.training.vla.dataset import Dataset
from foretell.training.vla.metrics import relative_error, report
from foretell.vla.policy import BINS, ActionSpace, expected_bins, peak_at_mean
from foretell.vla.small import KIND

QUICK_PASSES = 2  # of Jacobi iteration, when held-out error is measured during training
EVAL_BATCH_SIZE = 128
MAX_CHUNK_TOKENS = 2048

_TOKEN_NOISE, _ABSOLUTE_TOKEN_NOISE = 0.6, 1.0  # the share of input tokens that are replaced by another row's
_STATE_NOISE = 0.25  # in deviations. An exact pose would tell a policy for absolute targets its episode.
_LABEL_SIGMAS = (2.0, 16.0)  # in bins. Label smoothing teaches it that near bins are near actions.
_DISTANCE_WEIGHT = 0.2  # for each bin

Predict = Callable[[Tensor, Tensor], Tensor]
"""From [batch] indices of prompts and [batch, tokens] to the logits of each token, given those before it."""


def robot_settings(dataset: Dataset) -> dict[str, Any]:
    """The fields of a new policy's configuration that come from its data."""
    (_, horizon, size), deviation = dataset.actions.shape, dataset.states.std(0)
    if horizon * size > MAX_CHUNK_TOKENS:
        raise OptionError(f"with actions of {size} values, the horizon is at most {MAX_CHUNK_TOKENS // size}")
    return {
        "cameras": dataset.cameras,
        "state_mean": dataset.states.mean(0).tolist(),
        "state_deviation": np.where(deviation > 1e-6, deviation, 1).tolist(),
        "horizon": horizon,
        **dataset.action_settings(),
    }


def only_targets(space: ActionSpace) -> bool:
    """Whether every value but a gripper's is an absolute target, whose input tokens are all noise."""
    return bool(space.averaged.any() and np.delete(space.averaged, space.grippers).all())


class Learner(ABC):
    """A policy in training, with its data."""

    model: nn.Module
    """What its file holds."""
    fingerprint = ""

    def __init__(self, run: Run, dataset: Dataset, config: Any, device: torch.device) -> None:
        found = dataset.cameras, dataset.states.shape[1], dataset.actions.shape[2]
        if found != (expected := (list(config.cameras), len(config.state_mean), len(config.low))):
            raise OptionError(
                "the data has the cameras {}, {} values of state and {} of action; ".format(*found)
                + "the policy has {}, {} and {}".format(*expected)
            )
        self.run, self.dataset, self.config, self.device = run, dataset, config, device
        self.tokens, self._initial_guess = dataset.tokenize(config.space)
        self.quick_rows = dataset.val_rows
        """Those that are measured during training."""
        self._absolute = torch.from_numpy(config.space.averaged).repeat(config.horizon).to(device)
        self._distance_weights = _DISTANCE_WEIGHT * self._absolute
        self._labels = _smoothed_labels().to(device)

    @abstractmethod
    def predictor(self, rows: list[int]) -> Predict:
        """The decoder on the prompts of these rows, which are computed once and have no gradient."""

    @abstractmethod
    def decoder_params(self) -> list[nn.Parameter]:
        """The matrices that are trained in the decoder's layers."""

    def add_noise(self, tokens: Tensor) -> Tensor:
        """A policy that can copy its last action ignores the camera. VLA-0 masks its actions likewise."""
        shares = torch.where(self._absolute, _ABSOLUTE_TOKEN_NOISE, _TOKEN_NOISE)
        return torch.where(torch.rand_like(tokens, dtype=torch.float32) < shares, tokens.roll(1, 0), tokens)

    def jitter_(self, states: Tensor) -> None:
        """Add noise in place to a batch of standardized states, if the actions are absolute targets."""
        if self.config.space.averaged.any():
            states[:, :-1] += _STATE_NOISE * torch.randn_like(states[:, :-1])

    def loss(self, logits: Tensor, tokens: Tensor, slots: Tensor | slice = slice(None)) -> Tensor:
        """`slots` is [batch, tokens]: each token's place in its chunk, if they are not whole chunks."""
        loss = functional.cross_entropy(logits.flatten(0, 1), self._labels[tokens.flatten()])
        if not self._distance_weights.any():
            return loss
        # Each is least where the decoded bin is the median: the expected bin of an absolute target, or else
        # the likeliest one.
        of_expected = (expected_bins(logits) - tokens).abs()
        expected = (logits.softmax(2) * (torch.arange(BINS).to(tokens) - tokens[..., None]).abs()).sum(2)
        distances = torch.where(self._absolute[slots], of_expected, expected)
        return loss + (distances * self._distance_weights[slots]).mean()

    @torch.no_grad()
    def jacobi_trajectories(
        self, predict: Predict, rows: list[int], max_passes: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run batched Jacobi iteration to the fixed point, and return two tensors.

        - The iterates: uint8 [rows, 1 + passes, tokens], from the first guess. The fixed point fills it up.
        - The passes that changed the iterate: [rows]. Decoding needs one more, to see that it has converged.
        """
        length = max_passes or self.tokens.shape[1]
        iterates = self._initial_guess[rows].to(torch.uint8)[:, None].repeat(1, length + 1, 1)
        passes = torch.zeros(len(rows), dtype=torch.long)
        for active in torch.split(torch.arange(len(rows)), EVAL_BATCH_SIZE):
            for step in range(length):
                before = iterates[active, step].long()
                logits = predict(active, before.to(self.device))
                after = peak_at_mean(logits, self._absolute).argmax(2).cpu()
                iterates[active, step + 1 :] = after.to(torch.uint8)[:, None]
                if not len(active := active[(after != before).any(1)]):
                    break
                passes[active] += 1
        return iterates, passes

    def held_out_chunks(self, max_passes: int | None = None) -> Tensor:
        rows = self.quick_rows
        return self.jacobi_trajectories(self.predictor(rows), rows, max_passes)[0][:, -1]

    def validation(self) -> Validation:
        def error() -> float:
            chunks = self.held_out_chunks(QUICK_PASSES)
            return relative_error(self.dataset, self.config.space, self.quick_rows, chunks)

        return Validation(error, lambda error: self.save_best(result={"error": round(error, 4)}))

    def evaluate(self) -> Result:
        dataset, space, rows = self.dataset, self.config.space, self.dataset.val_rows
        iterates, passes = self.jacobi_trajectories(self.predictor(rows), rows)
        early = relative_error(dataset, space, rows, iterates[:, min(2, iterates.shape[1] - 1)])
        result = report(dataset, space, rows, iterates[:, -1])
        if self.run.data is not None:
            result["held_out_episodes"] = dataset.held_out_episodes
            result["skipped_episodes"] = dataset.skipped_episodes
        return result | {
            "error_after_two_passes": round(early, 4),
            "passes": round(passes.float().mean().item() + 1, 2),
        }

    def save_best(self, **about: Any) -> None:
        self.run.save_best(KIND, self.fingerprint, asdict(self.config), self.model.state_dict(), **about)

    def save(self, **about: Any) -> None:
        self.run.save(KIND, self.fingerprint, asdict(self.config), self.model.state_dict(), **about)


def _smoothed_labels() -> Tensor:
    """[BINS, BINS]: for each bin, the mean of its one-hot label and of Gaussians around it."""
    distances = (torch.arange(BINS) - torch.arange(BINS)[:, None]).float()
    gaussians = [(-0.5 * (distances / sigma) ** 2).softmax(1) for sigma in _LABEL_SIGMAS]
    return torch.stack([torch.eye(BINS), *gaussians]).mean(0)
