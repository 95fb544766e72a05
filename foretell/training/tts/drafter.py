"""`foretell train speech-drafter`: a drafter distilled from a speech model, and its groups' thresholds."""

from typing import Any

import torch
from torch import Tensor

from foretell.api.errors import OptionError
from foretell.kernels import select_backend
from foretell.models.weights import Weights, fingerprint
from foretell.training.loop import fit
from foretell.training.run import Run
from foretell.training.tts import reports
from foretell.training.tts.calibration import Hear, calibrate
from foretell.training.tts.samples import read_sentences, sample, split
from foretell.training.tts.trainer import Lessons, Student
from foretell.tts import groups
from foretell.tts.drafter.network import KIND
from foretell.tts.drafts import Drafts
from foretell.tts.loading import DEFAULT_MODEL, load_codec, load_model
from foretell.tts.synthesis import Synthesizer

REPORTS, EPOCHS, DEPTH, _BATCH, _RATE, _DECAY = 2000, 10, 5, 256, 4e-3, 0.02
_WORTH = 0.1  # the least chance of reaching a drafted token at which it repays its cost
_LIKELIHOOD = 0.15  # its weight beside the acceptance, which alone gives no gradient at the start
_HELD_OUT = 120  # phrases, or a fifth of them


def train(run: Run, hear: Hear) -> dict[str, Any]:
    """Write the drafter to `run.output`, and return what was measured on phrases kept out of training."""
    sentences = reports.take(REPORTS, 1) if run.data is None else read_sentences(run.data)
    backend, name = (
        select_backend(run.model.device, None, run.model.threads),
        run.model.model or DEFAULT_MODEL,
    )
    backend.claim_threads()
    with torch.no_grad():
        model = load_model(name, backend)
        codec, mark = load_codec(model.layout, backend), fingerprint(model.checkpoint)
        plain = Synthesizer(model, codec, Drafts(model, None))
        examples = sample(plain, phrases := split(plain, sentences), run.work / f"{KIND}-1-{mark}")
    if not (kept := min(_HELD_OUT, len(examples) // 5)):
        raise OptionError(f"the model can say {len(examples)} of the phrases, and training needs at least 5")
    torch.set_num_threads(backend.threads)
    lessons, held_out = Lessons(model, examples[kept:], DEPTH), Lessons(model, examples[:kept], DEPTH)
    torch.manual_seed(run.seed)
    student, slots = Student(model.decoder.config.hidden_size).to(backend.device), model.layout.slots

    def loss(step: int) -> Tensor:
        starts = lessons.starts[step % slots]
        entropy, passing = lessons.compare(
            student, step % slots, starts[torch.randint(len(starts), (_BATCH,))]
        )
        return (_LIKELIHOOD * entropy + 1 - passing).mean()

    steps = 1 + (run.epochs or EPOCHS) * sum(map(len, lessons.starts)) // (_BATCH * DEPTH)
    state, matrices = run.state(KIND, mark, sentences, steps), [*student.parameters()]
    fit(student, loss, steps=steps, rate=_RATE, decay=_DECAY, seed=run.seed, state=state, orthogonal=matrices)
    backend.claim_threads()
    with torch.no_grad():
        passing = torch.stack(
            [held_out.compare(student, *pair)[1] for pair in enumerate(held_out.starts)]
        ).mean(0)
        depth = max(int((passing.cumprod(0) > _WORTH).sum()), 1)
        weights = Weights(KIND, mark, {"depth": depth, "thresholds": [1.0] * slots}, {}, student.state_dict())
        size, trials = calibrate(Synthesizer(model, codec, Drafts(model, weights)), phrases[:kept], hear)
    result = {
        "phrases": len(examples) - kept,
        "exact_acceptance_by_depth": [round(chance, 3) for chance in passing.tolist()],
        "group_size": size,
        "by_group_size": {tried: trial._asdict() for tried, trial in trials.items()},
    }
    settings = {"depth": depth, "thresholds": groups.thresholds_for(groups.directions(model), size)}
    about = {"model": name, "data": run.credit, "result": result}
    Weights(KIND, mark, settings, about, student.state_dict()).save(run.output)
    return result
