"""`foretell train voice`: the demonstration voice, trained from scratch on speech that piper synthesizes."""

import logging
import random
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from foretell.api.errors import OptionError
from foretell.models.checkpoint import Checkpoint
from foretell.models.small_llama import Blocks, rms_norm
from foretell.training.loop import Hyperparameters, autocast, fit
from foretell.training.run import Result, Run
from foretell.training.tts.corpus import encode_corpus
from foretell.training.tts.reports import CHOICES, SPOKEN_FORMS, training_phrases
from foretell.tts.codecs import MIMI, mimi_codebooks
from foretell.tts.model import STOP, token_ranges
from foretell.tts.voice import KIND, VoiceConfig

logger = logging.getLogger(__name__)

PHRASES = 7000
HPARAMS = Hyperparameters(epochs=4, batch_size=20, lr=4e-3, weight_decay=0.1)
_HOLD_OUT_EVERY = 50  # phrases
_CODE_NOISE, _NEIGHBORS = 0.2, 16  # the share of input codes that are replaced by one of so many nearest
_ALIGN_LAYER, _ALIGN_WEIGHT = 1, 0.5
_ALIGN_OFFSETS, _ALIGN_SIGMA = (0.0, 4.0), 2.0  # in frames


class TrainingExample(NamedTuple):
    tokens: Tensor
    """The prompt and the codes."""
    labels: Tensor
    """For each of those, the next token, or -1 within the prompt."""
    alignment: Tensor
    """[tokens, offsets, words]: soft labels for the word that is being said now, and a little later."""


class _CodeEmbedding(nn.Module):
    """A row for the stop token and each code.

    It starts as a projection of the codec's vectors, so what is learned of one code holds for similar ones.
    """

    def __init__(self, codebooks: Tensor, width: int, scale: float) -> None:
        super().__init__()
        count, size, dim = codebooks.shape
        self._codebooks, self._scale = codebooks, scale
        self.projection = nn.Parameter(torch.randn(count, dim, width) / dim**0.5)
        self.codebook_bias = nn.Parameter(torch.randn(count, 1, width) / 2)
        self.code_bias = nn.Parameter(torch.zeros(count, size, width))
        self.stop = nn.Parameter(torch.randn(1, width))

    def forward(self) -> Tensor:
        codes = self._codebooks @ self.projection + self.codebook_bias + self.code_bias
        return torch.cat([self.stop, codes.flatten(0, 1)]) * self._scale


class VoiceTrainer(nn.Module):
    def __init__(self, config: VoiceConfig, codebooks: Tensor) -> None:
        super().__init__()
        whitened = _whiten(codebooks)
        self.inputs, self.head = (_CodeEmbedding(whitened, config.width, scale) for scale in (1.0, 0.1))
        self.text = nn.Parameter(torch.randn(1 + len(config.words), config.width))
        self.blocks = Blocks(config.width, config.inner, config.layers)
        self.align_head = nn.Linear(config.width, len(_ALIGN_OFFSETS) * len(config.words))
        self._config, self._neighbors = config, _nearest_codes(codebooks)

    def embeddings(self) -> Tensor:
        return torch.cat([self.inputs(), self.text])

    def losses(self, batch: Sequence[TrainingExample], noise: float) -> tuple[Tensor, Tensor]:
        """The mean loss of a code, and the alignment loss."""
        device, start_token = self.text.device, self._config.start_token
        tokens, labels, alignment = (
            pad_sequence([*column], True, padding).to(device)
            for column, padding in zip(zip(*batch, strict=True), (start_token, -1, 0), strict=True)
        )
        noisy = (torch.rand(tokens.shape) < noise).to(device) & (tokens < start_token)
        ranks = torch.randint(_NEIGHBORS, (int(noisy.sum()),)).to(device)
        tokens[noisy] = self._neighbors[tokens[noisy] - 1, ranks]
        with autocast(device):
            layers = [*self.blocks.outputs(functional.embedding(tokens, self.embeddings()))]
            speech, head, total = labels >= 0, self.head(), torch.zeros((), device=device)
            hidden, targets = rms_norm(layers[-1][speech]), labels[speech]
            for ids in token_ranges(self._config.slots, self._config.size):
                rows = (targets >= ids.start) & (targets < ids.stop)
                logits = (hidden[rows] @ head[ids.start : ids.stop].T).float()
                total += functional.cross_entropy(logits, targets[rows] - ids.start, reduction="sum")
            logits = (
                self.align_head(rms_norm(layers[_ALIGN_LAYER][speech])).float().view(-1, alignment.shape[-1])
            )
            return total / len(targets), functional.cross_entropy(logits, alignment[speech].flatten(0, 1))


def train(run: Run) -> Result:
    if run.data is not None or run.model.model is not None:
        raise OptionError(
            "the voice is trained from nothing, on speech that it synthesises: give no data or model"
        )
    backend, codec = run.backend("fp32"), Checkpoint(MIMI, vocabulary=False)
    phrases = training_phrases(PHRASES)
    words = sorted({word for phrase in phrases for word in phrase})
    config = VoiceConfig(words, max(map(len, phrases)), forms=SPOKEN_FORMS, choices=CHOICES)
    codes = encode_corpus(phrases, run.work / "voice-1", codec, config.slots, backend)
    examples = [_make_example(*pair, config) for pair in zip(phrases, codes, strict=True)]
    train_set = [example for index, example in enumerate(examples) if index % _HOLD_OUT_EVERY]
    torch.manual_seed(run.seed)
    trainer = VoiceTrainer(config, mimi_codebooks(codec, config.slots).to(backend.device)).to(backend.device)
    batches = _bucketed_batches(train_set, run.epochs or HPARAMS.epochs, run.seed)
    logger.info("Training on %d phrases", len(train_set))

    def loss_fn(step: int) -> Tensor:
        code_loss, alignment_loss = trainer.losses(batches[step], _CODE_NOISE)
        return code_loss + _ALIGN_WEIGHT * alignment_loss

    state_path = run.state_path(KIND, len(batches), config)
    fit(trainer, loss_fn, len(batches), HPARAMS, run.seed, state_path, list(trainer.blocks.parameters()))
    with torch.no_grad():
        val_loss, _ = trainer.losses(examples[::_HOLD_OUT_EVERY], noise=0)
        tensors = {"embeddings": trainer.embeddings(), "head": trainer.head(), **trainer.blocks.state_dict()}
    result = {"phrases": len(train_set), "held_out_loss": round(val_loss.item(), 3)}
    run.save(KIND, "", asdict(config), tensors, result=result)
    return result


def _make_example(words: list[str], codes: Tensor, config: VoiceConfig) -> TrainingExample:
    """`codes` is [frames, codebooks]. The alignment assumes that every letter takes equally long.

    It teaches an early layer to follow the prompt, which so little data would otherwise teach slowly.
    """
    prompt = torch.tensor(config.tokenize(words))
    speech = (1 + codes + torch.arange(config.slots) * config.size).flatten()
    labels = torch.cat([torch.full((len(prompt) - 1,), -1), speech, torch.tensor([STOP])])
    letters = torch.tensor([config.words.index(word) for word in words for _ in f"{word} "])  # their words
    frames = (torch.arange(len(labels)) - len(prompt))[:, None] / config.slots + torch.tensor(_ALIGN_OFFSETS)
    distances = frames[:, :, None] - torch.linspace(0, len(codes) - 2, len(letters))
    alignment = (-0.5 * (distances / _ALIGN_SIGMA) ** 2).softmax(2) @ torch.eye(len(config.words))[letters]
    return TrainingExample(torch.cat([prompt, speech]), labels, alignment.half())


def _bucketed_batches(examples: list[TrainingExample], epochs: int, seed: int) -> list[list[TrainingExample]]:
    """Batches of examples of about equal length, so that little is padding."""
    rng, size, batches = random.Random(seed), HPARAMS.batch_size, []
    for _ in range(epochs):
        order = sorted(examples, key=lambda example: len(example.tokens) + rng.uniform(0, 12))
        epoch = [order[start : start + size] for start in range(0, len(order), size)]
        batches += rng.sample(epoch, len(epoch))
    return batches


def _nearest_codes(codebooks: Tensor) -> Tensor:
    """[codes, neighbors]: for each code, the tokens of the nearest ones in its codebook."""
    nearest = torch.cdist(codebooks, codebooks).topk(_NEIGHBORS + 1, largest=False).indices[:, :, 1:]
    first_tokens = 1 + torch.arange(len(codebooks), device=codebooks.device) * codebooks.shape[1]
    return (nearest + first_tokens[:, None, None]).flatten(0, 1)


def _whiten(codebooks: Tensor) -> Tensor:
    """Each codebook's first 128 principal components, half whitened, with a root mean square of 1."""
    u, singular, _ = torch.linalg.svd(codebooks - codebooks.mean(1, keepdim=True), full_matrices=False)
    components: Tensor = (u * singular[:, None].sqrt())[:, :, :128]
    return components / components.square().mean((1, 2), keepdim=True).sqrt()
