"""`foretell train voice`: the demonstration voice, from nothing."""

import logging
import random
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from foretell.api.errors import OptionError
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.small_llama import Blocks, norm
from foretell.models.weights import Weights
from foretell.training.loop import fit
from foretell.training.precision import matmul_type
from foretell.training.run import Run
from foretell.training.tts import reports
from foretell.training.tts.corpus import Phrase, gather
from foretell.tts.codecs.mimi import code_vectors
from foretell.tts.model import STOP
from foretell.tts.voice.shape import KIND, Shape

logger = logging.getLogger(__name__)

PHRASES, EPOCHS, _BATCH, _RATE, _DECAY = 7000, 4, 20, 4e-3, 0.1
_HELD_OUT = 50  # one phrase in so many
_NEIGHBOURS, _SWAPPED = 16, 0.2  # of the codes that it reads, the share that become a neighbour
_GUIDE_LAYER, _GUIDE_WEIGHT = 1, 0.5
_GUIDE_LEADS, _GUIDE_BLUR = (0.0, 4.0), 2.0  # frames


class _Example(NamedTuple):
    tokens: Tensor
    """The prompt and the codes."""
    labels: Tensor
    """For each of those, the next token, or -1 within the prompt."""
    guide: Tensor
    """[tokens, leads, words]"""


class _Codes(nn.Module):
    """A row for the stop token and each code. It starts as a map of the codec's vectors, so that what is
    learned of one code holds for those that sound like it."""

    def __init__(self, vectors: Tensor, width: int, scale: float) -> None:
        super().__init__()
        slots, size, depth = vectors.shape
        self._vectors, self._scale = vectors, scale
        self.maps = nn.Parameter(torch.randn(slots, depth, width) / depth**0.5)
        self.slots = nn.Parameter(torch.randn(slots, 1, width) / 2)
        self.own = nn.Parameter(torch.zeros(slots, size, width))
        self.stop = nn.Parameter(torch.randn(1, width))

    def forward(self) -> Tensor:
        codes = self._vectors @ self.maps + self.slots + self.own
        return torch.cat([self.stop, codes.flatten(0, 1)]) * self._scale


class _Network(nn.Module):
    def __init__(self, shape: Shape, vectors: Tensor) -> None:
        super().__init__()
        self.inputs, self.head = _Codes(vectors, shape.width, 1.0), _Codes(vectors, shape.width, 0.1)
        self.text = nn.Parameter(torch.randn(1 + len(shape.words), shape.width))
        self.blocks = Blocks(shape.width, shape.inner, shape.layers)
        self.guide = nn.Linear(shape.width, len(_GUIDE_LEADS) * len(shape.words))
        self._shape = shape

    def embeddings(self) -> Tensor:
        return torch.cat([self.inputs(), self.text])

    def forward(self, tokens: Tensor, labels: Tensor, guide: Tensor) -> tuple[Tensor, Tensor]:
        """The mean loss of a code, and that of the guide."""
        layers = [*self.blocks.outputs(functional.embedding(tokens, self.embeddings()))]
        spoken, size, head = labels >= 0, self._shape.size, self.head()
        hidden, wanted = norm(layers[-1][spoken]), labels[spoken]
        slots, total = (wanted - 1).clamp_min(0) // size, hidden.new_zeros((), dtype=torch.float32)
        for slot, rows in enumerate(head.split([size + 1] + [size] * (self._shape.slots - 1))):
            own, first = slots == slot, slot * size + (slot > 0)
            total += functional.cross_entropy(
                (hidden[own] @ rows.T).float(), wanted[own] - first, reduction="sum"
            )
        guessed = self.guide(norm(layers[_GUIDE_LAYER][spoken])).float().view(-1, guide.shape[-1])
        return total / len(wanted), functional.cross_entropy(guessed, guide[spoken].flatten(0, 1))


def train(run: Run) -> dict[str, Any]:
    """Write the voice to `run.output`, and return what was measured on phrases kept out of training."""
    if run.data is not None or run.model.model is not None:
        raise OptionError(
            "the voice is trained from nothing, on speech that it synthesises: give no data or model"
        )
    backend = select_backend(run.model.device, "fp32", run.model.threads)
    backend.claim_threads()
    codec, device = Checkpoint(Shape.codec, vocabulary=False), backend.device
    phrases = gather(PHRASES, run.work, codec, Shape.slots, backend)
    shape = Shape(
        sorted({w for phrase in phrases for w in phrase.words}),
        max(len(p.words) for p in phrases),
        forms=reports.forms(),
        choices=reports.CHOICES,
    )
    examples = [_example(phrase, shape) for phrase in phrases]
    held_out, trained = examples[::_HELD_OUT], [e for n, e in enumerate(examples) if n % _HELD_OUT]
    vectors = code_vectors(codec, shape.slots).to(device)
    neighbours = _neighbours(vectors)
    torch.manual_seed(run.seed)
    network = _Network(shape, _standardise(vectors)).to(device)
    batches = _batches(trained, run.epochs or EPOCHS, run.seed)
    logger.info("Training on %d phrases", len(trained))

    def losses(batch: Sequence[_Example], swapped: float) -> tuple[Tensor, Tensor]:
        tokens, labels, guide = (
            pad_sequence([*column], True, padding).to(device)
            for column, padding in zip(zip(*batch, strict=True), (shape.start, -1, 0), strict=True)
        )
        swap = (torch.rand(tokens.shape) < swapped).to(device) & (tokens < shape.start)
        tokens[swap] = neighbours[tokens[swap] - 1, torch.randint(_NEIGHBOURS, (int(swap.sum()),)).to(device)]
        with torch.autocast(device.type, torch.bfloat16, matmul_type(device) is torch.bfloat16):
            result: tuple[Tensor, Tensor] = network(tokens, labels, guide)
        return result

    def loss(step: int) -> Tensor:
        codes, guide = losses(batches[step], _SWAPPED)
        return codes + _GUIDE_WEIGHT * guide

    state, matrices = run.state(KIND, len(batches), shape), [*network.blocks.parameters()]
    fit(
        network,
        loss,
        steps=len(batches),
        rate=_RATE,
        decay=_DECAY,
        seed=run.seed,
        state=state,
        orthogonal=matrices,
    )
    with torch.no_grad():
        result = {"phrases": len(trained), "held_out_loss": round(losses(held_out, 0)[0].item(), 3)}
        tensors = {"embeddings": network.embeddings(), "head": network.head()}
    tensors |= network.blocks.state_dict()
    Weights(KIND, "", asdict(shape), {"data": run.credit, "result": result}, tensors).save(run.output)
    return result


def _example(phrase: Phrase, shape: Shape) -> _Example:
    """The guide says which word is being said, and which comes soon, as if each letter took as long.

    It teaches an early layer to follow the prompt, which so little data would teach slowly.
    """
    prompt, frames = torch.tensor(shape.spell(phrase.words)), len(phrase.codes)
    codes = (1 + phrase.codes + torch.arange(shape.slots) * shape.size).flatten()
    labels = torch.cat([torch.full((len(prompt) - 1,), -1), codes, torch.tensor([STOP])])
    letters = (prompt[:-1] - shape.start - 1).repeat_interleave(
        torch.tensor([len(w) + 1 for w in phrase.words])
    )
    times = (torch.arange(len(labels)) - len(prompt))[:, None] / shape.slots + torch.tensor(_GUIDE_LEADS)
    distances = times[:, :, None] - torch.linspace(0, frames - 2, len(letters))
    guide = (-0.5 * (distances / _GUIDE_BLUR) ** 2).softmax(2) @ torch.eye(len(shape.words))[letters]
    return _Example(torch.cat([prompt, codes]), labels, guide.half())


def _batches(examples: Sequence[_Example], epochs: int, seed: int) -> list[list[_Example]]:
    """Of about equal lengths, so that little is padding."""
    generator, batches = random.Random(seed), []
    for _ in range(epochs):
        order = sorted(examples, key=lambda example: len(example.tokens) + generator.uniform(0, 12))
        epoch = [order[first : first + _BATCH] for first in range(0, len(order), _BATCH)]
        batches += generator.sample(epoch, len(epoch))
    return batches


def _neighbours(vectors: Tensor) -> Tensor:
    """[codes, neighbours]: for each code, the tokens of the nearest ones in its slot."""
    nearest = torch.cdist(vectors, vectors).topk(_NEIGHBOURS + 1, largest=False).indices[:, :, 1:]
    firsts = 1 + torch.arange(len(vectors), device=vectors.device) * vectors.shape[1]
    return (nearest + firsts[:, None, None]).flatten(0, 1)


def _standardise(vectors: Tensor) -> Tensor:
    """Each slot's vectors along their main axes, half whitened, and of unit size on average."""
    axes, spreads, _ = torch.linalg.svd(vectors - vectors.mean(1, keepdim=True), full_matrices=False)
    kept: Tensor = (axes * spreads[:, None].sqrt())[:, :, :128]
    return kept / kept.square().mean((1, 2), keepdim=True).sqrt()
