"""`foretell train hybrid`: a fast decoder for a Whisper checkpoint, from a folder of audio alone."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from foretell.api.errors import OptionError
from foretell.asr.hybrid.decoder import KIND
from foretell.asr.hybrid.spelling import Spelling
from foretell.asr.whisper.model import DEFAULT_MODEL, Whisper
from foretell.asr.whisper.window import POSITION_SAMPLES
from foretell.decoding.engine import Engine, Job
from foretell.kernels import Backend, select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.weights import Weights, fingerprint
from foretell.models.whisper import load_lm_head
from foretell.training.asr.hybrid_examples import Dataset
from foretell.training.asr.hybrid_labels import label
from foretell.training.asr.hybrid_trainer import Student
from foretell.training.cache import FeatureCache
from foretell.training.files import find_inputs
from foretell.training.loop import fit, schedule
from foretell.training.run import Run

logger = logging.getLogger(__name__)

EPOCHS, _BATCH, _RATE, _DECAY = 5, 8, 2e-3, 0.05
_HELD_OUT, _MOST_HELD_OUT = 0.03, 200
_LEAST_SHARE = 0.05  # of the utterances, for the decoder to draft in a language


def train(run: Run) -> dict[str, Any]:
    """Write the weights to `run.output`, and return what was measured on utterances kept out of training."""
    sources = find_inputs(run.folder, "recordings")
    checkpoint = Checkpoint(run.model.model or DEFAULT_MODEL)
    backend = select_backend(run.model.device, run.model.precision, run.model.threads)
    identity = fingerprint(checkpoint)
    engine = Engine()
    try:
        whisper = engine.submit(_load(checkpoint, backend)).result()
        examples = label(engine, whisper, sources, FeatureCache(run.work / f"{KIND}-1-{identity}"))
    finally:
        engine.close()
    dataset = Dataset(examples, Spelling(whisper.vocabulary))
    if len(dataset) < 2:
        raise OptionError(f"{run.folder} has under two utterances of clear speech in a script with spaces")
    held_out = min(int(_HELD_OUT * len(dataset)) + 1, _MOST_HELD_OUT)
    hours = sum(len(example["audio"]) for example in examples) * POSITION_SAMPLES / 16_000 / 3600
    logger.info("Training on %d utterances, %.1f hours", len(dataset), hours)

    torch.set_num_threads(backend.threads)
    torch.manual_seed(run.seed)
    student = Student(*load_lm_head(checkpoint), dataset.choices).to(backend.device)
    batches = schedule(range(held_out, len(dataset)), run.epochs or EPOCHS, _BATCH, run.seed)
    fit(
        student,
        lambda step: student.loss(dataset.batch(batches[step], backend.device, skip=step % 2)),
        steps=len(batches),
        rate=_RATE,
        decay=_DECAY,
        seed=run.seed,
        state=run.state(KIND, identity, [targets.tolist() for targets in dataset.targets]),
    )

    codes = {token: code for code, token in whisper.vocabulary.languages.items()}
    spoken = Counter(codes[int(example["language"])] for example in examples)
    languages = sorted(code for code, count in spoken.items() if count >= _LEAST_SHARE * len(examples))
    result = {"hours": round(hours, 2), "languages": languages}
    result |= _measure(student, dataset, range(held_out), backend.device)
    about = {"model": checkpoint.name, "data": run.credit, "result": result}
    Weights(KIND, identity, {"languages": languages}, about, student.export()).save(run.output)
    return result


def _load(checkpoint: Checkpoint, backend: Backend) -> Job[Whisper]:
    backend.claim_threads()
    yield None
    return Whisper(checkpoint, backend)


@torch.no_grad()
def _measure(
    student: Student, dataset: Dataset, numbers: Sequence[int], device: torch.device
) -> dict[str, Any]:
    """How often a spoken token is named rightly, with a slot put in wherever the onset was missed."""
    batch = dataset.batch(numbers, device)
    _, names, owners = student(batch)
    logits = torch.nn.functional.linear(names.vectors[owners >= 0], student.embeddings, student.bias)
    hits = logits.topk(3).indices == batch.targets[owners[owners >= 0], :1]
    return {
        "held_out_tokens": len(hits),
        "first_guess_right": round(hits[:, 0].float().mean().item(), 4),
        "among_three_guesses": round(hits.any(1).float().mean().item(), 4),
    }
