"""The drafter as it is trained. `network.py` runs the same weights on a back end's kernels.

Like EAGLE-3, it reads three of the target's layers and is trained on its own guesses, several steps deep.
Like EAGLE and SpecVLM, it predicts the target's last hidden state, and so borrows the target's output head.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.api.vision import DraftVisual
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import LlamaConfig
from foretell.training.precision import matmul_type
from foretell.training.vlm.examples import Lesson
from foretell.vlm.compressor import Compressor, text_rows
from foretell.vlm.eagle import EPS, HEAD_SIZE, EagleConfig, output_head

_SHARES = (1.0, 0.5, 0.25, 0.12)  # of the roots, those that go on to each depth: the likeliest to get there
_FEATURE_WEIGHT, _AHEAD_WEIGHT, _AHEAD_EVERY = 1.0, 0.3, 10
_ROUND = 64  # rows; a CPU compiles a bf16 matmul for each shape that it meets
_POSITIONS = 8192


class Step(NamedTuple):
    """One depth of drafting, from many roots at once."""

    states: Tensor
    guesses: Tensor
    """Of the target's last hidden state."""
    logprobs: Tensor
    places: Tensor
    """Which of the batch's answer tokens each row predicts."""


class _Batch:
    """The lessons' answers end to end. Root `i` is the row whose successor predicts answer token `i`."""

    def __init__(self, lessons: Sequence[Lesson]) -> None:
        lengths = [len(lesson.chances) for lesson in lessons]
        self.ends = list(accumulate(lengths))
        device = lessons[0].chances.device
        self.last = torch.tensor(self.ends).repeat_interleave(torch.tensor(lengths)).to(device) - 1
        """For each root, the last one of its lesson."""
        self.likeliest = torch.cat([lesson.likeliest for lesson in lessons])
        self.chances = torch.cat([lesson.chances for lesson in lessons])
        self.written = torch.cat([lesson.tokens[-len(lesson.chances) :] for lesson in lessons])


class Student(nn.Module):
    mean: Tensor
    deviation: Tensor
    vocabulary: Tensor
    embeddings: Tensor
    head: Tensor
    head_bias: Tensor
    columns: Tensor

    def __init__(
        self, shape: EagleConfig, checkpoint: Checkpoint, vocabulary: Tensor, mean: Tensor, deviation: Tensor
    ) -> None:
        super().__init__()
        config, width = LlamaConfig.from_checkpoint(checkpoint), shape.width
        self.shape = shape
        self.enter = nn.Linear(len(mean) + config.hidden_size, width)
        self.carry = nn.Linear(width + config.hidden_size, width)
        self.qkv = nn.Linear(width, 3 * shape.heads * HEAD_SIZE)
        self.out = nn.Linear(shape.heads * HEAD_SIZE, width)
        self.up = nn.ModuleList(nn.Linear(width, 2 * shape.inner) for _ in range(shape.mlps))
        self.down = nn.ModuleList(nn.Linear(shape.inner, width) for _ in range(shape.mlps))
        self.guess = nn.ModuleList(nn.Linear(width, config.hidden_size) for _ in range(1 + shape.ahead))
        self.compressor = Compressor(width)
        for layer in (self.out, *self.down, *self.guess):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)
        embeddings = _norm(checkpoint[f"{config.prefix}embed_tokens.weight"].float())
        self.register_buffer("embeddings", embeddings, persistent=False)
        self.name_tokens(checkpoint, vocabulary)
        self._rope = shape.rope(_POSITIONS, torch.device("cpu"))

    def name_tokens(self, checkpoint: Checkpoint, vocabulary: Tensor) -> None:
        """Choose the tokens that it can guess."""
        head, bias = output_head(checkpoint, vocabulary, self.mean.cpu(), self.deviation.cpu())
        columns = torch.full((len(self.embeddings),), -1).index_copy_(0, vocabulary, torch.arange(len(head)))
        head = head.to(matmul_type(self.mean.device))
        parts = {"vocabulary": vocabulary.clone(), "head": head, "head_bias": bias, "columns": columns}
        for name, tensor in parts.items():
            self.register_buffer(name, tensor.to(self.mean.device), persistent=name == "vocabulary")

    def matrices(self) -> list[Tensor]:
        layers = (self.enter, self.carry, self.qkv, self.out, *self.up, *self.down, self.guess[0])
        return [layer.get_parameter("weight") for layer in layers]

    def loss(self, lessons: Sequence[Lesson], operators: Sequence[DraftVisual]) -> Tensor:
        batch, width = _Batch(lessons), self.head.shape[1]
        hidden = torch.cat([lesson.features[-len(lesson.chances) :, -width:] for lesson in lessons])
        hidden = (hidden - self.mean[-width:]) / self.deviation[-width:]
        total = hidden.new_zeros(())
        for depth, step in enumerate(self.unroll(lessons, operators, _SHARES)):
            total += self.surprise(
                step.logprobs, batch.likeliest[step.places], batch.chances[step.places]
            ).sum()
            errors = functional.smooth_l1_loss(step.guesses.float(), hidden[step.places], reduction="sum")
            total += _FEATURE_WEIGHT * errors / width
            for ahead in range(1, len(self.guess) if depth == 0 else 0):
                roots = step.places[step.places + ahead <= batch.last[step.places]][ahead::_AHEAD_EVERY]
                _, logprobs = self._predict(step.states[roots], ahead)
                taught = batch.likeliest[roots + ahead], batch.chances[roots + ahead]
                total += _AHEAD_WEIGHT * self.surprise(logprobs, *taught).sum()
        return total / (len(hidden) * sum(_SHARES))

    @torch.no_grad()
    def score(self, lesson: Lesson, operator: DraftVisual) -> tuple[float, Tensor]:
        """The mean surprise at the first drafted token, and bool [answer, 4]: which guess was right."""
        logprobs = next(self.unroll([lesson], [operator], [1.0])).logprobs
        surprise = self.surprise(logprobs, lesson.likeliest, lesson.chances).mean().item()
        return surprise, self.vocabulary[logprobs.topk(4).indices] == lesson.likeliest[:, :1]

    def surprise(self, logprobs: Tensor, tokens: Tensor, chances: Tensor) -> Tensor:
        """Each row's cross-entropy, over those of `tokens` that the drafter can name."""
        columns = self.columns[tokens]
        return -(logprobs.gather(1, columns.clamp_min(0)) * chances * (columns >= 0)).sum(1)

    def rows(self, lessons: Sequence[Lesson]) -> tuple[Tensor, ...]:
        """Each lesson's rows as the layer takes them, but for the last, which has nothing left to predict."""
        lengths, width = [len(lesson.tokens) - 1 for lesson in lessons], len(self.mean)
        sizes = [*lengths, -sum(lengths) % _ROUND]
        inputs = self.mean.new_empty(sum(sizes), self.enter.in_features, dtype=matmul_type(self.mean.device))
        *parts, padding = torch.split(inputs, sizes)
        padding.zero_()
        for lesson, part in zip(lessons, parts, strict=True):
            part[:, :width] = (lesson.features[:-1] - self.mean).div_(self.deviation)
            part[:, width:] = self.embeddings[lesson.tokens[:-1]]
        return torch.split(_apply(self.enter, inputs).float(), sizes)[:-1]

    def unroll(
        self, lessons: Sequence[Lesson], operators: Sequence[DraftVisual], shares: Sequence[float]
    ) -> Iterator[Step]:
        """Draft from every root along the answer's own tokens, as `drafter.py` does along one branch."""
        batch, device = _Batch(lessons), self.mean.device
        contexts, numbers = [], []
        for lesson, operator, x in zip(lessons, operators, self.rows(lessons), strict=True):
            visual = self.compressor(operator, x, lesson.tiles, lesson.attention)
            contexts.append(torch.cat([visual, x[text_rows(lesson.tiles, len(x)).to(device)]]))
            numbers.append(torch.arange(-len(visual), len(contexts[-1]) - len(visual)).clamp_min(0))
        ends = list(accumulate(map(len, contexts)))
        at = torch.cat(
            [torch.arange(end - len(s.chances), end) for end, s in zip(ends, lessons, strict=True)]
        )
        x, positions = torch.cat(contexts), torch.cat(numbers)
        q, *context = self._project(x, positions)
        roots = torch.arange(_rounded(len(at)) if self.training else len(at))
        q, x, positions = (part[at[roots]] for part in (q, x, positions))
        roots, at = roots.to(device), at.to(device)

        branch: list[tuple[Tensor, Tensor]] = []  # the keys and values of each root's drafted rows
        luck = torch.zeros(len(roots), device=device)
        for depth, share in enumerate([*shares[1:], 0.0]):
            x = x + _apply(self.out, _attend(q, context, ends, branch, at[roots]))
            for up, down in zip(self.up, self.down, strict=True):
                gate, value = _apply(up, _norm(x)).chunk(2, 1)
                x = x + _apply(down, functional.silu(gate) * value)
            step = Step(x, *self._predict(x, 0), roots + depth)
            yield step

            written = batch.written[step.places]
            columns = self.columns[written]
            luck += step.logprobs.detach().gather(1, columns.clamp_min(0)[:, None])[:, 0]
            luck[(columns < 0) | (step.places == batch.last[roots])] = -torch.inf
            count = _rounded(min(int(share * len(at)), int(luck.isfinite().sum())))
            if not count:
                return
            kept = luck.topk(count).indices.sort().values
            roots, luck, positions = roots[kept], luck[kept], positions[kept.cpu()] + 1
            x = _apply(self.carry, torch.cat([_norm(x[kept]), self.embeddings[written[kept]]], 1)).float()
            q, k, v = self._project(x, positions)
            branch = [*((keys[kept], values[kept]) for keys, values in branch), (k, v)]

    def _project(self, x: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        qkv = torch.view_as_complex(_apply(self.qkv, _norm(x)).float().view(len(x), -1, 2))
        turned = torch.view_as_real(qkv * self._rope.freqs_cis(positions).to(x.device))
        return turned.view(len(x), 3, self.shape.heads, HEAD_SIZE).unbind(1)

    def _predict(self, states: Tensor, ahead: int) -> tuple[Tensor, Tensor]:
        guesses = _apply(self.guess[ahead], _norm(states))
        return guesses, _multiply(guesses, self.head, self.head_bias).log_softmax(1)


def _attend(
    q: Tensor, context: Sequence[Tensor], ends: list[int], branch: Sequence[tuple[Tensor, Tensor]], at: Tensor
) -> Tensor:
    """Each query sees its lesson's rows up to row `at` of the context, and its own branch."""
    starts, q = [0, *ends[:-1]], q / HEAD_SIZE**0.5
    lengths = [end - start for start, end in zip(starts, ends, strict=True)]
    counts = [int(((at >= start) & (at < end)).sum()) for start, end in zip(starts, ends, strict=True)]
    own = torch.cat([q[:, :, :0], *((q * keys).sum(2, keepdim=True) for keys, _ in branch)], 2)
    parts = (*(torch.split(x, counts) for x in (q, own, at)), *(torch.split(x, lengths) for x in context))
    mixed, left = [], []
    for start, queries, own_scores, last, keys, values in zip(starts, *parts, strict=True):
        later = torch.arange(start, start + len(keys), device=q.device) > last[:, None]
        scores = (queries.transpose(0, 1) @ keys.permute(1, 2, 0)).masked_fill_(later, -torch.inf)
        weights = torch.cat([scores, own_scores.transpose(0, 1)], 2).softmax(2)
        seen, drafted = torch.split(weights, [len(keys), len(branch)], 2)
        mixed.append((seen @ values.transpose(0, 1)).transpose(0, 1))
        left.append(drafted.transpose(0, 1))
    out, weights = torch.cat(mixed), torch.cat(left)
    for depth, (_, values) in enumerate(branch):
        out = out + weights[:, :, depth, None] * values
    return out.flatten(1)


def _apply(layer: nn.Module, x: Tensor) -> Tensor:
    return _multiply(x, layer.get_parameter("weight"), layer.get_parameter("bias"))


def _multiply(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    dtype = matmul_type(x.device)
    if missing := -len(x) % _ROUND:
        return _multiply(functional.pad(x.to(dtype), (0, 0, 0, missing)), weight, bias)[: len(x)]
    return functional.linear(x.to(dtype), weight.to(dtype), bias.to(dtype))


def _rounded(count: int) -> int:
    """Leaving a few of many rows out is cheaper than padding them."""
    return count - count % _ROUND if count > 4 * _ROUND else count


def _norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=EPS)
