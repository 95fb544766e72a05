"""`foretell train ceed`: consistency distillation with mixed labels, as in CEED-VLA (arXiv:2506.13725).

The student learns to predict, from any of the teacher's Jacobi iterates, what it predicts from the fixed
point. The paper states none of its constants, so these are ours. Only the decoder is trained.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from foretell.api.errors import OptionError
from foretell.api.modalities import VLA
from foretell.models.weights import Weights
from foretell.training.data import digest
from foretell.training.loop import Hyperparameters, Validation, autocast, fit
from foretell.training.run import Result, Run
from foretell.training.vla.dataset import Dataset
from foretell.training.vla.policy import QUICK_PASSES, encode, evaluate, jacobi_trajectories
from foretell.vla.policy import BINS
from foretell.vla.small import KIND, load_network, policy_file, resize_images

HPARAMS = Hyperparameters(epochs=2, batch_size=64, lr=3e-4)
_MAX_TOKENS = 320_000  # in the chunks whose trajectories are recorded: 10,000 chunks of 32
_NEXT_TOKEN_WEIGHT = 0.2  # the paper's omega
_MAX_TEACHER_ERROR = 12.0  # the paper's delta, in bins


def train(run: Run) -> Result:
    name = run.model.model or VLA.default_model
    if (path := policy_file(name)) is None:
        raise OptionError(
            f"ceed distils a shipped policy or a file from `foretell train policy`, not {name!r}"
        )
    device, teacher = run.backend("fp32").device, Weights.load(path, KIND)
    config, network = load_network(name, teacher)
    network.to(device).senses.requires_grad_(False)
    dataset = Dataset(run, config.horizon, resize_images)
    data = encode(dataset, config)
    teacher_result = evaluate(network, config, dataset, data)
    held_out_fixed_points = jacobi_trajectories(network, data, dataset.val_rows)[1][:, -1]

    rows = dataset.train_rows[:: math.ceil(len(dataset.train_rows) * len(network.slots) / _MAX_TOKENS)]
    prompts, iterates, passes = jacobi_trajectories(network, data, rows)
    fixed_points = iterates[:, -1].long()
    labels = mixed_labels(fixed_points, data.tokens[rows])
    batches = run.batches(range(len(rows)), HPARAMS)

    def loss_fn(step: int) -> Tensor:
        batch = batches[step]
        iterate = iterates[batch, (torch.rand(len(batch)) * passes[batch]).long()].long()
        prompt, label = prompts[batch].to(device), labels[batch].to(device)
        with autocast(device):
            from_iterate, from_label = network(prompt, iterate.to(device)), network(prompt, label)
            with torch.no_grad():
                from_fixed_point = network(prompt, fixed_points[batch].to(device))
        log_q, log_p = (logits.flatten(0, 1).log_softmax(1) for logits in (from_iterate, from_fixed_point))
        consistency = functional.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
        next_token = functional.cross_entropy(from_label.flatten(0, 1), label.flatten())
        return consistency + _NEXT_TOKEN_WEIGHT * next_token

    def distance_from_teacher() -> float:
        """That of an early exit from the teacher's fixed point, as a share of the bins."""
        early = jacobi_trajectories(network, data, dataset.val_rows, QUICK_PASSES)[1][:, -1]
        return (early.float() - held_out_fixed_points).abs().mean().item() / BINS

    def save_best(error: float) -> None:
        result = {"distance_from_teacher": round(error, 4)}
        run.save_best(KIND, "", teacher.settings, network.state_dict(), model=name, result=result)

    fit(
        network,
        loss_fn,
        len(batches),
        HPARAMS,
        run.seed,
        run.state_path("ceed", dataset.identity, digest(path)),
        list(network.blocks.parameters()),
        minutes=run.minutes,
        validation=Validation(distance_from_teacher, save_best),
    )
    result = {"moments": len(rows), **evaluate(network, config, dataset, data), "teacher": teacher_result}
    run.save(KIND, "", teacher.settings, network.state_dict(), model=name, result=result)
    return result


def mixed_labels(teacher: Tensor, demonstrated: Tensor) -> Tensor:
    """[rows, tokens]: the teacher's chunk where it is near the demonstrated one, and that one elsewhere."""
    near = (teacher - demonstrated).abs().float().mean(1, keepdim=True) < _MAX_TEACHER_ERROR
    return torch.where(near, teacher, demonstrated)
