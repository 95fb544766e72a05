"""`foretell train ceed`: consistency distillation with mixed labels, as in CEED-VLA (arXiv:2506.13725).

The student learns to predict, from any of the teacher's Jacobi iterates, what it predicts from the fixed
point. The paper states none of its constants, so these are ours. Only the decoder is trained.
"""

import logging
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
from foretell.training.vla.learner import QUICK_PASSES, Learner
from foretell.training.vla.policy import SmallLearner
from foretell.training.vla.smolvlm import AdapterLearner
from foretell.vla.policy import BINS
from foretell.vla.small import KIND, policy_file
from foretell.vla.smolvlm import is_adapter

logger = logging.getLogger(__name__)

HPARAMS = Hyperparameters(epochs=2, batch_size=64, lr=3e-4)
ADAPTER_HPARAMS = Hyperparameters(epochs=1, batch_size=8, lr=3e-4)
# The tokens of the chunks whose trajectories are recorded: 10,000 chunks of 32, or 1,000 for an adapter.
_MAX_TOKENS, _ADAPTER_MAX_TOKENS = 320_000, 32_000
_NEXT_TOKEN_WEIGHT = 0.2  # the paper's omega
_MAX_TEACHER_ERROR = 12.0  # the paper's delta, in bins


def train(run: Run) -> Result:
    name = run.model.model or VLA.default_model
    if (path := policy_file(name)) is None:
        raise OptionError(
            f"ceed distils a shipped policy or a file from `foretell train policy`, not {name!r}"
        )
    student: Learner
    if is_adapter(teacher := Weights.load(path, KIND)):
        student, hparams, max_tokens = (
            AdapterLearner.load(run, name, teacher),
            ADAPTER_HPARAMS,
            _ADAPTER_MAX_TOKENS,
        )
    else:
        student, hparams, max_tokens = SmallLearner.load(run, name, teacher), HPARAMS, _MAX_TOKENS
    student.model.get_submodule("senses").requires_grad_(False)
    device, rows = student.device, student.dataset.train_rows
    teacher_result, held_out_fixed_points = student.evaluate(), student.held_out_chunks()
    if student.config.space.averaged.any() and teacher_result["passes"] <= QUICK_PASSES:
        # A policy for absolute targets ignores its own tokens, and distillation would teach it to copy them.
        logger.warning("%s already converges in two passes, so it is saved unchanged", name)
        student.save(
            model=name, result=(result := {"moments": 0, **teacher_result, "teacher": teacher_result})
        )
        return result

    rows = rows[:: math.ceil(len(rows) * student.tokens.shape[1] / max_tokens)]
    predict = student.predictor(rows)
    iterates, passes = student.jacobi_trajectories(predict, rows)
    fixed_points = iterates[:, -1].long()
    labels = mixed_labels(fixed_points, student.tokens[rows])
    batches = run.batches(range(len(rows)), hparams)

    def loss_fn(step: int) -> Tensor:
        batch = torch.tensor(batches[step])
        iterate = iterates[batch, (torch.rand(len(batch)) * passes[batch]).long()].long()
        label = labels[batch].to(device)
        with autocast(device):
            from_iterate, from_label = predict(batch, iterate.to(device)), predict(batch, label)
            with torch.no_grad():
                from_fixed_point = predict(batch, fixed_points[batch].to(device))
        log_q, log_p = (logits.flatten(0, 1).log_softmax(1) for logits in (from_iterate, from_fixed_point))
        consistency = functional.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
        next_token = functional.cross_entropy(from_label.flatten(0, 1), label.flatten())
        return consistency + _NEXT_TOKEN_WEIGHT * next_token

    def distance_from_teacher() -> float:
        """That of an early exit from the teacher's fixed point, as a share of the bins."""
        early = student.held_out_chunks(QUICK_PASSES).float()
        return (early - held_out_fixed_points).abs().mean().item() / BINS

    def save_best(error: float) -> None:
        student.save_best(model=name, result={"distance_from_teacher": round(error, 4)})

    fit(
        student.model,
        loss_fn,
        len(batches),
        hparams,
        run.seed,
        run.state_path("ceed", student.dataset.identity, digest(path)),
        student.decoder_params(),
        minutes=run.minutes,
        validation=Validation(distance_from_teacher, save_best),
    )
    result = {"moments": len(rows), **student.evaluate(), "teacher": teacher_result}
    student.save(model=name, result=result)
    return result


def mixed_labels(teacher: Tensor, demonstrated: Tensor) -> Tensor:
    """[rows, tokens]: the teacher's chunk where it is near the demonstrated one, and that one elsewhere."""
    near = (teacher - demonstrated).abs().float().mean(1, keepdim=True) < _MAX_TEACHER_ERROR
    return torch.where(near, teacher, demonstrated)
