"""`foretell train eagle`: a drafter for a vision-language checkpoint, from a folder of pictures alone."""

import logging
import random
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foretell.api.errors import OptionError
from foretell.api.modalities import VLM
from foretell.kernels import Backend, select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import LlamaConfig
from foretell.models.weights import Weights, fingerprint
from foretell.training.cache import Example, FeatureCache
from foretell.training.files import find_inputs
from foretell.training.loop import fit, schedule
from foretell.training.run import Run
from foretell.training.vlm import labels
from foretell.training.vlm.examples import Dataset
from foretell.training.vlm.gate import fit_gate
from foretell.training.vlm.trainer import Student
from foretell.vlm.compressor import OPERATORS
from foretell.vlm.eagle import KIND, EagleConfig
from foretell.vlm.model import VisionLanguageModel

logger = logging.getLogger(__name__)

EPOCHS, _BATCH, _RATE, _DECAY = 2, 28, 3e-3, 0.1
_HELD_OUT, _MOST_HELD_OUT = 0.015, 60
_TRAINED_TOKENS, _DRAFTED_TOKENS = 4096, 8192  # the head is the target's, so it can name untrained tokens too
_MOMENT_ANSWERS = 200


def train(run: Run) -> dict[str, Any]:
    """Write the weights to `run.output`, and return what was measured on pictures kept out of training."""
    sources = find_inputs(run.folder, "pictures")
    checkpoint = Checkpoint(run.model.model or VLM.default_model)
    backend = select_backend(run.model.device, run.model.precision, run.model.threads)
    identity = fingerprint(checkpoint)
    cache = FeatureCache(run.work / f"{KIND}-1-{identity}")
    pictures, placeholder = _label(sources, checkpoint, backend, cache)
    if len(pictures) < 2:
        raise OptionError(f"{run.folder} has under two pictures that can be read")
    kept_out = min(int(_HELD_OUT * len(pictures)) + 1, _MOST_HELD_OUT)
    held_out, dataset = Dataset(pictures[:kept_out], placeholder), Dataset(pictures[kept_out:], placeholder)
    logger.info("Training on %d answers, %d tokens", len(dataset), dataset.tokens)

    torch.set_num_threads(backend.threads)
    torch.manual_seed(run.seed)
    config, device = LlamaConfig.from_checkpoint(checkpoint), backend.device
    shape, likeliest = EagleConfig.for_target(config.hidden_size), dataset.likeliest(config.vocab_size)
    student = Student(shape, checkpoint, likeliest[:_TRAINED_TOKENS], *dataset.moments(_MOMENT_ANSWERS))
    student.to(device)
    batches = schedule(range(len(dataset)), run.epochs or EPOCHS, _BATCH, run.seed)

    def loss(step: int) -> Tensor:
        lessons = [dataset[number].to(device) for number in batches[step]]
        return student.loss(lessons, random.Random(step).choices(OPERATORS, k=len(lessons)))

    state = run.state(KIND, identity, shape, len(dataset), dataset.tokens, likeliest.tolist())
    matrices = student.matrices()
    fit(
        student,
        loss,
        steps=len(batches),
        rate=_RATE,
        decay=_DECAY,
        seed=run.seed,
        state=state,
        orthogonal=matrices,
    )

    student.name_tokens(checkpoint, likeliest[:_DRAFTED_TOKENS])
    lessons = [held_out[number].to(device) for number in range(len(held_out))]
    fit_gate(student, lessons)
    hits = torch.cat([student.score(lesson, "full")[1] for lesson in lessons])
    result = {
        "pictures": len(pictures) - kept_out,
        "tokens": dataset.tokens,
        "held_out_tokens": len(hits),
        "first_guess_right": round(hits[:, 0].float().mean().item(), 4),
        "among_four_guesses": round(hits.any(1).float().mean().item(), 4),
    }
    about = {"model": checkpoint.name, "data": run.credit, "result": result}
    Weights(KIND, identity, asdict(shape), about, student.state_dict()).save(run.output)
    return result


def _label(
    sources: list[Path], checkpoint: Checkpoint, backend: Backend, cache: FeatureCache
) -> tuple[list[list[Example]], int]:
    """Each picture's answers, and the token that stands for a visual embedding."""
    backend.claim_threads()
    model = VisionLanguageModel(checkpoint, backend, labels.KV_ROWS)
    return labels.label(model, sources, cache), model.family.image_token.id(model.tokenizer)
