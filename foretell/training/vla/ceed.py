"""`foretell train ceed`: consistency distillation with mixed labels, as in CEED-VLA (arXiv:2506.13725).

The student learns to give, from any of the teacher's Jacobi iterates, what it gives from the fixed point. The
paper states none of its constants, so these are ours. Only the decoder is trained.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foretell.api.errors import OptionError
from foretell.api.modalities import VLA
from foretell.kernels import select_backend
from foretell.models.weights import Weights
from foretell.training.cache import digest
from foretell.training.loop import fit, schedule
from foretell.training.precision import matmul_type
from foretell.training.run import Run
from foretell.training.vla.examples import Examples
from foretell.training.vla.jacobi import assess, iterate
from foretell.vla.small import KIND, load_network, policy_file

EPOCHS, _BATCH, _RATE = 2, 64, 3e-4
_MOST_MOMENTS = 10_000
_NEXT_TOKEN_WEIGHT = 0.2  # the paper's omega
_NEAR = 12.0  # its delta: within so many bins of the demonstration, the teacher's chunk is the label


def train(run: Run) -> dict[str, Any]:
    """Write the student to `run.output`, and return what was measured on episodes kept out of training."""
    name = run.model.model or VLA.default_model
    if (path := policy_file(name)) is None:
        raise OptionError(
            f"ceed distils a shipped policy or a file from `foretell train policy`, not {name!r}"
        )
    backend = select_backend(run.model.device, "fp32", run.model.threads)
    backend.claim_threads()
    teacher, device = Weights.load(path, KIND), backend.device
    shape, network = load_network(name, teacher)
    network.to(device).senses.requires_grad_(False)
    examples = Examples(run)
    data = examples.encode(shape)
    before = assess(network, data, examples.held_out)

    moments = examples.trained[:: math.ceil(len(examples.trained) / _MOST_MOMENTS)]
    prompts, iterates, passes = iterate(network, data, moments)
    labels = mixed_labels(fixed := iterates[:, -1].long(), data.tokens[moments])
    batches = schedule(range(len(prompts)), run.epochs or EPOCHS, _BATCH, run.seed)

    def loss(step: int) -> Tensor:
        rows = batches[step]
        drawn = iterates[rows, (torch.rand(len(rows)) * passes[rows]).long()].long()
        prompt, label = prompts[rows].to(device), labels[rows].to(device)
        with torch.autocast(device.type, torch.bfloat16, matmul_type(device) is torch.bfloat16):
            guessed, taught = network(prompt, drawn.to(device)), network(prompt, label)
            with torch.no_grad():
                settled = network(prompt, fixed[rows].to(device))
        ours, goal = (logits.flatten(0, 1).log_softmax(1) for logits in (guessed, settled))
        consistency = functional.kl_div(ours, goal, reduction="batchmean", log_target=True)
        return consistency + _NEXT_TOKEN_WEIGHT * functional.cross_entropy(
            taught.flatten(0, 1), label.flatten()
        )

    state = run.state("ceed", examples.identity, digest(path))
    fit(
        network,
        loss,
        steps=len(batches),
        rate=_RATE,
        decay=0,
        seed=run.seed,
        state=state,
        orthogonal=list(network.blocks.parameters()),
    )
    result = {"moments": len(prompts), **assess(network, data, examples.held_out), "teacher": before}
    about = {"model": name, "data": run.credit, "result": result}
    Weights(KIND, "", teacher.settings, about, network.state_dict()).save(run.output)
    return result


def mixed_labels(teacher: Tensor, demonstrated: Tensor) -> Tensor:
    """All are [moments, tokens]."""
    near = (teacher - demonstrated).abs().float().mean(1, keepdim=True) < _NEAR
    return torch.where(near, teacher, demonstrated)
