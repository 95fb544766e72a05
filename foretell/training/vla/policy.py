"""`foretell train policy`: a small policy, trained from scratch. With `--model`, see `smolvlm.py`."""

import logging

import torch
from torch import Tensor, nn

from foretell.api.errors import OptionError
from foretell.models.weights import Weights
from foretell.training.loop import Hyperparameters, autocast, fit
from foretell.training.run import Result, Run
from foretell.training.vla import smolvlm
from foretell.training.vla.dataset import HORIZON, Dataset
from foretell.training.vla.learner import (
    EVAL_BATCH_SIZE,
    MAX_CHUNK_TOKENS,
    Learner,
    Predict,
    only_targets,
    robot_settings,
)
from foretell.vla.policy import BINS
from foretell.vla.small import (
    KIND,
    PolicyConfig,
    PolicyNetwork,
    load_network,
    normalize_instruction,
    resize_images,
)

logger = logging.getLogger(__name__)

HPARAMS = Hyperparameters(epochs=10, batch_size=64, lr=4e-3, weight_decay=0.05)
_MIN_STEPS = 2000  # so that a small dataset gets more epochs
_PRUNE_EVERY = 8  # steps, of which one drops some visual tokens, as `keep_visual` does
_BRIGHTNESS_JITTER = 0.1


def train(run: Run) -> Result:
    if run.model.model is not None:
        return smolvlm.train(run, run.model.model)
    if run.layers or run.image_size:
        raise OptionError(
            "--layers and --image-size need --model, such as HuggingFaceTB/SmolVLM-256M-Instruct"
        )
    device, dataset = run.backend("fp32").device, Dataset(run, run.horizon or HORIZON, resize_images)
    instructions = sorted(set(map(normalize_instruction, dataset.instructions)))
    config, rows = PolicyConfig(instructions=instructions, **robot_settings(dataset)), dataset.train_rows
    logger.info("Training on %d frames", len(rows))
    torch.manual_seed(run.seed)
    network = PolicyNetwork(config)
    if only_targets(config.space):
        _initialize_for_targets(network, config)
    learner = SmallLearner(run, dataset, config, network, device)
    # Longer chunks come in smaller batches, so that a step takes as long.
    hparams = HPARAMS._replace(batch_size=min(HPARAMS.batch_size, MAX_CHUNK_TOKENS // len(network.slots)))
    epochs = max(HPARAMS.epochs, _MIN_STEPS * hparams.batch_size // len(rows))
    batches = run.batches(rows, hparams._replace(epochs=epochs))

    def loss_fn(step: int) -> Tensor:
        tokens = learner.tokens[batches[step]].to(device)
        with autocast(device):
            prompt = learner.augmented_prompt(batches[step], prune=step % _PRUNE_EVERY == 0)
            logits = network(prompt, learner.add_noise(tokens))
        return learner.loss(logits, tokens)

    convolutions = [param for param in network.senses.convolutions.parameters() if param.dim() > 1]
    fit(
        network,
        loss_fn,
        len(batches),
        hparams,
        run.seed,
        run.state_path(KIND, dataset.identity, config),
        [*learner.decoder_params(), *convolutions, network.senses.project.weight],
        minutes=run.minutes,
        validation=learner.validation(),
    )
    result = {"moments": len(rows), **learner.evaluate()}
    learner.save(result=result)
    return result


@torch.no_grad()
def _initialize_for_targets(network: PolicyNetwork, config: PolicyConfig) -> None:
    """Start with what an arm's long chunks would take minutes to teach: near bins, and near steps, are alike.

    Every action token that it reads in training is noise, so their embeddings are 0 and stay so.
    """

    def smooth(count: int, frequencies: int) -> Tensor:
        """[count, width]: a random mix of slow cosines along the rows."""
        orders = torch.arange(1, frequencies + 1)
        cosines = (torch.linspace(0, torch.pi, count)[:, None] * orders).cos() / orders
        return cosines @ torch.randn(frequencies, config.width)

    slots = torch.randn(config.space.size, config.width) + 0.6 * smooth(config.horizon, 2)[:, None]
    network.slots.copy_(0.5 * slots.flatten(0, 1).roll(-1, 0))  # Each slot predicts the token after its own.
    network.head.weight.copy_(0.05 * smooth(BINS, 16))
    network.bins.requires_grad_(False).weight.zero_()


class SmallLearner(Learner):
    model: PolicyNetwork

    def __init__(
        self, run: Run, dataset: Dataset, config: PolicyConfig, network: PolicyNetwork, device: torch.device
    ) -> None:
        super().__init__(run, dataset, config, device)
        self.model = network.to(device)
        words = torch.tensor([config.tokenize(text) for text in dataset.instructions])
        states = torch.from_numpy(config.standardize(dataset.states)).float()
        self._inputs = dataset.pixels, words[dataset.instruction_ids], states

    @classmethod
    def load(cls, run: Run, name: str, weights: Weights) -> "SmallLearner":
        device, (config, network) = run.backend("fp32").device, load_network(name, weights)
        return cls(run, Dataset(run, config.horizon, resize_images), config, network, device)

    def _select(self, rows: Tensor | list[int]) -> list[Tensor]:
        return [column[rows].to(self.device) for column in self._inputs]

    def augmented_prompt(self, rows: list[int], *, prune: bool) -> Tensor:
        pixels, words, states = self._select(rows)
        self.jitter_(states)
        gains = 1 + _BRIGHTNESS_JITTER * (2 * torch.rand(len(rows), 1, 1, 1, 1) - 1)
        words, visual, state = self.model.senses(pixels * gains.to(self.device), words, states)
        if prune:
            count = visual.shape[1]
            visual = visual[
                :, torch.randperm(count)[: int(torch.randint(count // 3, count, ()))].sort().values
            ]
        return torch.cat([words, visual, state], 1)

    @torch.no_grad()
    def predictor(self, rows: list[int]) -> Predict:
        batches = torch.split(torch.tensor(rows), EVAL_BATCH_SIZE)
        prompts = torch.cat([torch.cat(self.model.senses(*self._select(batch)), 1) for batch in batches])
        return lambda indices, tokens: self.model(prompts[indices], tokens)

    def decoder_params(self) -> list[nn.Parameter]:
        return list(self.model.blocks.parameters())
