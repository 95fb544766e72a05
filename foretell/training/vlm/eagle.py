"""`foretell train eagle`: a drafter for a vision-language checkpoint, from a folder of images alone."""

import logging
import random
from collections.abc import Sequence
from dataclasses import asdict

import torch
from torch import Tensor

from foretell.api.errors import OptionError
from foretell.api.modalities import VLM
from foretell.models.checkpoint import Checkpoint
from foretell.models.weights import fingerprint, fitting_weights
from foretell.training.data import find_inputs
from foretell.training.loop import Hyperparameters, fit
from foretell.training.metrics import accuracy
from foretell.training.run import Result, Run
from foretell.training.vlm.answers import KV_ROWS, generate_answers
from foretell.training.vlm.dataset import Dataset, TrainingExample
from foretell.training.vlm.trainer import EagleTrainer
from foretell.vlm.compressor import GATED, OPERATORS, gate_input
from foretell.vlm.eagle import KIND, SHIPPED, EagleConfig
from foretell.vlm.model import VisionLanguageModel

logger = logging.getLogger(__name__)

HPARAMS = Hyperparameters(epochs=2, batch_size=28, lr=3e-3, weight_decay=0.1)
FINE_TUNING = HPARAMS._replace(epochs=1, lr=1e-3)
_VAL_SHARE, _MAX_VAL_IMAGES = 0.05, 20
_TRAIN_VOCAB, _DRAFT_VOCAB = 4096, 8192  # the head is the target's, so it can draft untrained tokens too
_STATISTICS_ANSWERS = 200
_GATE_STEPS, _GATE_LR = 300, 0.02
_GATE_L2 = 1e-2  # leaves only the preferences that many inputs share
_LEVELS = 35  # on each side of zero, of int8's 127. The file then compresses to 5.5 bits a weight.
_ROW_COST = 1e-4  # in nats, for each visual row that the drafter must attend to


def train(run: Run) -> Result:
    sources = find_inputs(run.folder, "pictures")
    checkpoint, backend = Checkpoint(run.model.model or VLM.default_model), run.backend()
    start = fitting_weights(checkpoint, KIND, SHIPPED, run.init)
    model, model_id = VisionLanguageModel(checkpoint, backend, KV_ROWS), fingerprint(checkpoint)
    images = generate_answers(model, sources, run.work / f"{KIND}-2-{model_id}")
    target, image_token = model.decoder.config, model.family.image_token.id(model.tokenizer)
    del model  # Training needs its memory.
    if len(images) < 2:
        raise OptionError(f"{run.folder} has under two pictures that can be read")
    num_val = min(int(_VAL_SHARE * len(images)) + 1, _MAX_VAL_IMAGES)
    val_set, dataset = (Dataset(x, image_token, backend.device) for x in (images[:num_val], images[num_val:]))
    logger.info("Training on %d answers, %d tokens", len(dataset), dataset.num_tokens)

    torch.set_num_threads(backend.threads)
    torch.manual_seed(run.seed)
    ranked = dataset.ranked_tokens(target.vocab_size, start.tensors["vocabulary"] if start else None)
    if start is None:
        config, hparams = EagleConfig.for_target(target.hidden_size), HPARAMS
        mean, std = dataset.feature_statistics(_STATISTICS_ANSWERS)
    else:
        logger.info("Starting from the drafter in %s", run.init or SHIPPED)
        config, hparams = EagleConfig(**start.settings), FINE_TUNING
        mean, std = start.tensors["mean"], start.tensors["deviation"]
    trainer = EagleTrainer(config, checkpoint, ranked[:_TRAIN_VOCAB], mean, std).to(backend.device)
    if start is not None:
        trainer.load_state_dict(start.tensors | {"vocabulary": trainer.vocabulary})
    batches = run.batches(range(len(dataset)), hparams)

    def loss_fn(step: int) -> Tensor:
        examples = [dataset[index] for index in batches[step]]
        return trainer.loss(examples, random.Random(step).choices(OPERATORS, k=len(examples)))

    data = len(dataset), dataset.num_tokens, ranked.tolist()
    state_path = run.state_path(KIND, model_id, config, *data, start and start.about)
    fit(trainer, loss_fn, len(batches), hparams, run.seed, state_path, trainer.muon_params())

    _round_weights(trainer)
    trainer.set_vocabulary(checkpoint, ranked[:_DRAFT_VOCAB])
    examples = [val_set[index] for index in range(len(val_set))]
    _fit_gate(trainer, examples)
    hits = torch.cat([trainer.evaluate(example, "full")[1] for example in examples])
    result = {
        "pictures": len(images) - num_val,
        "tokens": dataset.num_tokens,
        "held_out_tokens": len(hits),
        "first_guess_right": accuracy(hits, 1),
        "among_four_guesses": accuracy(hits, 4),
    }
    run.save(KIND, model_id, asdict(config), trainer.state_dict(), model=checkpoint.name, result=result)
    return result


@torch.no_grad()
def _round_weights(trainer: EagleTrainer) -> None:
    for weight in (*trainer.muon_params(), *(head.get_parameter("weight") for head in trainer.guess[1:])):
        steps = weight.abs().amax(1, keepdim=True).clamp_min(1e-20) / _LEVELS
        weight.div_(steps).round_().mul_(steps)


def _fit_gate(trainer: EagleTrainer, examples: Sequence[TrainingExample]) -> None:
    """Train the gate that chooses the compressor's operator.

    SpecVLM trains its gate with the drafter, through Gumbel-softmax samples. Here the drafter first learns to
    use every operator. The gate then minimizes the exact expected loss, on held-out images.
    """
    compressor, gate_inputs, costs = trainer.compressor, [], []
    with torch.no_grad():
        for example in examples:
            (x,) = trainer.embed([example])
            gate_inputs.append(gate_input(x[: len(x) - example.answer_length + 1], example.tiles))
            rows = {name: len(compressor(name, x, example.tiles, example.attention)) for name in GATED}
            costs.append([trainer.evaluate(example, name)[0] + _ROW_COST * rows[name] for name in GATED])
    inputs, gate = torch.stack(gate_inputs), compressor.gate
    regrets = torch.tensor(costs, device=inputs.device)  # [examples, operators]
    regrets -= regrets.mean(1, keepdim=True)
    regrets /= regrets.std().clamp_min(1e-9)
    for param in gate.parameters():
        torch.nn.init.zeros_(param)
    optimizer = torch.optim.Adam(gate.parameters(), _GATE_LR)
    for _ in range(_GATE_STEPS):
        optimizer.zero_grad()
        loss = (gate(inputs).softmax(1) * regrets).sum(1).mean() + _GATE_L2 * gate.weight.square().sum()
        loss.backward()
        optimizer.step()
