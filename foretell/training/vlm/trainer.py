"""The EAGLE drafter with trainable layers, and its loss. `vlm/eagle` runs the same weights for inference.

Like EAGLE-3, it reads three of the target's layers and is trained on its own predictions, several steps deep.
Like EAGLE and SpecVLM, it predicts the target's last hidden state, and so borrows the target's output head.

A batch's answers lie end to end. Root `i` is the row from which a draft predicts answer token `i`.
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
from foretell.models.small_llama import rms_norm
from foretell.training.loop import matmul_dtype
from foretell.training.vlm.dataset import TrainingExample
from foretell.vlm.compressor import Compressor, text_rows
from foretell.vlm.eagle import HEAD_SIZE, EagleConfig, output_head

_DEPTH_SHARES = (1.0, 0.5, 0.25, 0.12)  # of the roots, those trained at each depth: the likeliest to reach it
_LOOKAHEAD_WEIGHT, _LOOKAHEAD_STRIDE = 0.3, 10  # for the heads that predict further tokens in one pass
_ROW_MULTIPLE = 64  # a CPU compiles a bf16 matmul for each shape that it meets, so shapes are rounded
_MAX_POSITIONS = 8192


class DraftStep(NamedTuple):
    """One depth of drafting, from many roots at once."""

    states: Tensor
    predicted_hidden: Tensor
    logprobs: Tensor
    """[roots, draft vocabulary]"""
    targets: Tensor
    """[roots]: the index, among the batch's answer tokens, of the one that each row predicts."""


class _PaddedLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return _padded_linear(x, self.weight, self.bias)


class EagleTrainer(nn.Module):
    """The names of its layers and persistent buffers are those of the tensors in a drafter's file."""

    def __init__(
        self, config: EagleConfig, checkpoint: Checkpoint, vocabulary: Tensor, mean: Tensor, std: Tensor
    ) -> None:
        super().__init__()
        self.config, target = config, LlamaConfig.from_checkpoint(checkpoint)
        width, target_width = config.width, target.hidden_size
        self.enter = _PaddedLinear(len(mean) + target_width, width)  # from the target's features and a token
        self.carry = _PaddedLinear(width + target_width, width)  # from the drafter's own state and a token
        self.qkv = _PaddedLinear(width, 3 * config.heads * HEAD_SIZE)
        self.out = _PaddedLinear(config.heads * HEAD_SIZE, width)
        self.up = nn.ModuleList(_PaddedLinear(width, 2 * config.inner) for _ in range(config.mlps))
        self.down = nn.ModuleList(_PaddedLinear(config.inner, width) for _ in range(config.mlps))
        self.guess = nn.ModuleList(_PaddedLinear(width, target_width) for _ in range(1 + config.ahead))
        self.compressor = Compressor(width)
        for param in nn.ModuleList([self.out, self.down, self.guess]).parameters():
            nn.init.zeros_(param)
        self.mean, self.deviation = nn.Buffer(mean), nn.Buffer(std)
        embeddings = rms_norm(checkpoint[f"{target.prefix}embed_tokens.weight"].float())
        self.embeddings = nn.Buffer(embeddings, persistent=False)
        self.set_vocabulary(checkpoint, vocabulary)
        self._freqs_cis = config.freqs_cis(_MAX_POSITIONS)

    def set_vocabulary(self, checkpoint: Checkpoint, vocabulary: Tensor) -> None:
        """Choose the tokens that it can draft. `draft_ids` gives each token's index among them, or -1."""
        head, bias = output_head(checkpoint, vocabulary, self.mean.cpu(), self.deviation.cpu())
        ids = torch.full((len(self.embeddings),), -1).index_copy_(0, vocabulary, torch.arange(len(head)))
        device = self.mean.device
        self.vocabulary = nn.Buffer(vocabulary.to(device, copy=True))
        self.draft_ids = nn.Buffer(ids.to(device), persistent=False)
        self.head = nn.Buffer(head.to(device, matmul_dtype(device)), persistent=False)
        self.head_bias = nn.Buffer(bias.to(device), persistent=False)

    def muon_params(self) -> list[Tensor]:
        layers = (self.enter, self.carry, self.qkv, self.out, *self.up, *self.down, self.guess[0])
        return [layer.get_parameter("weight") for layer in layers]

    def loss(self, examples: Sequence[TrainingExample], operators: Sequence[DraftVisual]) -> Tensor:
        width, last = self.head.shape[1], _last_roots(examples)
        tokens = torch.cat([example.top_tokens for example in examples])
        probs = torch.cat([example.top_probs for example in examples])
        hidden = torch.cat([example.features[-example.answer_length :, -width:] for example in examples])
        hidden = (hidden - self.mean[-width:]) / self.deviation[-width:]
        total = hidden.new_zeros(())
        for depth, step in enumerate(self.unroll(examples, operators, _DEPTH_SHARES)):
            targets, predicted = step.targets, step.predicted_hidden.float()
            total += self._cross_entropy(step.logprobs, tokens[targets], probs[targets]).sum()
            total += functional.smooth_l1_loss(predicted, hidden[targets], reduction="sum") / width
            for ahead in range(1, len(self.guess) if depth == 0 else 0):
                roots = targets[targets + ahead <= last[targets]][ahead::_LOOKAHEAD_STRIDE]
                _, logprobs = self._predict(step.states[roots], ahead)
                losses = self._cross_entropy(logprobs, tokens[roots + ahead], probs[roots + ahead])
                total += _LOOKAHEAD_WEIGHT * losses.sum()
        return total / (len(hidden) * sum(_DEPTH_SHARES))

    @torch.no_grad()
    def evaluate(self, example: TrainingExample, operator: DraftVisual) -> tuple[float, Tensor]:
        """The mean loss of the first drafted token, and bool [answer length, 4]: which guess was right."""
        logprobs = next(self.unroll([example], [operator], [1.0])).logprobs
        loss = self._cross_entropy(logprobs, example.top_tokens, example.top_probs).mean().item()
        return loss, self.vocabulary[logprobs.topk(4).indices] == example.top_tokens[:, :1]

    def embed(self, examples: Sequence[TrainingExample]) -> tuple[Tensor, ...]:
        """Each example's input rows, [rows - 1, width]. The last row has nothing left to predict."""
        lengths, width = [len(example.tokens) - 1 for example in examples], len(self.mean)
        sizes = [*lengths, -sum(lengths) % _ROW_MULTIPLE]
        inputs = self.mean.new_empty(sum(sizes), self.enter.in_features, dtype=matmul_dtype(self.mean.device))
        *parts, padding = torch.split(inputs, sizes)
        padding.zero_()
        for example, part in zip(examples, parts, strict=True):
            part[:, :width] = (example.features[:-1] - self.mean).div_(self.deviation)
            part[:, width:] = self.embeddings[example.tokens[:-1]]
        return torch.split(self.enter(inputs).float(), sizes)[:-1]

    def unroll(
        self, examples: Sequence[TrainingExample], operators: Sequence[DraftVisual], shares: Sequence[float]
    ) -> Iterator[DraftStep]:
        """Draft from every root along the answer's own tokens, as inference does along one branch."""
        device, last = self.mean.device, _last_roots(examples)
        answers = torch.cat([example.tokens[-example.answer_length :] for example in examples])
        contexts, position_ids = [], []
        for example, operator, x in zip(examples, operators, self.embed(examples), strict=True):
            visual = self.compressor(operator, x, example.tiles, example.attention)
            contexts.append(torch.cat([visual, x[text_rows(example.tiles, len(x)).to(device)]]))
            position_ids.append(torch.arange(-len(visual), len(contexts[-1]) - len(visual)).clamp_min(0))
        ends = list(accumulate(map(len, contexts)))
        spans = zip(examples, ends, strict=True)
        root_rows = torch.cat([torch.arange(end - example.answer_length, end) for example, end in spans])
        x, positions = torch.cat(contexts), torch.cat(position_ids)
        q, *context_kv = self._project_qkv(x, positions)
        roots = torch.arange(_round_down(len(root_rows)) if self.training else len(root_rows))
        q, x, positions = (part[root_rows[roots]] for part in (q, x, positions))
        roots, root_rows = roots.to(device), root_rows.to(device)

        branch_kv: list[tuple[Tensor, Tensor]] = []  # for each depth, of each root's drafted row
        path_logprobs = torch.zeros(len(roots), device=device)
        for depth, share in enumerate([*shares[1:], 0.0]):
            x = x + self.out(_attend(q, context_kv, ends, branch_kv, root_rows[roots]))
            for up, down in zip(self.up, self.down, strict=True):
                gate, value = up(rms_norm(x)).chunk(2, 1)
                x = x + down(functional.silu(gate) * value)
            step = DraftStep(x, *self._predict(x, 0), roots + depth)
            yield step

            tokens = answers[step.targets]
            ids = self.draft_ids[tokens]
            path_logprobs += step.logprobs.detach().gather(1, ids.clamp_min(0)[:, None])[:, 0]
            path_logprobs[(ids < 0) | (step.targets == last[roots])] = -torch.inf
            count = _round_down(min(int(share * len(root_rows)), int(path_logprobs.isfinite().sum())))
            if not count:
                return
            kept = path_logprobs.topk(count).indices.sort().values
            roots, path_logprobs, positions = roots[kept], path_logprobs[kept], positions[kept.cpu()] + 1
            x = self.carry(torch.cat([rms_norm(x[kept]), self.embeddings[tokens[kept]]], 1)).float()
            q, k, v = self._project_qkv(x, positions)
            branch_kv = [*((keys[kept], values[kept]) for keys, values in branch_kv), (k, v)]

    def _project_qkv(self, x: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        qkv = self.qkv(rms_norm(x)).float().view(len(x), 3, self.config.heads, HEAD_SIZE)
        pairs = torch.view_as_complex(qkv[:, :2].unflatten(3, (-1, 2)))
        rotated = torch.view_as_real(pairs * self._freqs_cis[positions, None, None].to(x.device))
        return *rotated.flatten(3).unbind(1), qkv[:, 2]

    def _predict(self, states: Tensor, ahead: int) -> tuple[Tensor, Tensor]:
        hidden = self.guess[ahead](rms_norm(states))
        return hidden, _padded_linear(hidden, self.head, self.head_bias).log_softmax(1)

    def _cross_entropy(self, logprobs: Tensor, tokens: Tensor, probs: Tensor) -> Tensor:
        """[rows], against the target's top tokens. Those outside the draft vocabulary do not count."""
        ids = self.draft_ids[tokens]
        return -(logprobs.gather(1, ids.clamp_min(0)) * probs * (ids >= 0)).sum(1)


def _last_roots(examples: Sequence[TrainingExample]) -> Tensor:
    """[roots]: for each root, the last root of its example."""
    lengths = torch.tensor([example.answer_length for example in examples], device=examples[0].tokens.device)
    return lengths.cumsum(0).repeat_interleave(lengths) - 1


def _attend(
    q: Tensor, context_kv: list[Tensor], ends: list[int], branch_kv: list[tuple[Tensor, Tensor]], rows: Tensor
) -> Tensor:
    """Each query attends to its example's context up to its root's row in `rows`, and to its own branch."""
    starts, q = [0, *ends[:-1]], q / HEAD_SIZE**0.5
    lengths = [end - start for start, end in zip(starts, ends, strict=True)]
    counts = [int(((rows >= start) & (rows < end)).sum()) for start, end in zip(starts, ends, strict=True)]
    own = torch.cat([q[:, :, :0], *((q * keys).sum(2, keepdim=True) for keys, _ in branch_kv)], 2)
    parts = *(torch.split(x, counts) for x in (q, own, rows)), *(torch.split(x, lengths) for x in context_kv)
    outputs, branch_weights = [], []
    for start, queries, branch_scores, root_rows, keys, values in zip(starts, *parts, strict=True):
        future = torch.arange(start, start + len(keys), device=q.device) > root_rows[:, None]
        scores = (queries.transpose(0, 1) @ keys.permute(1, 2, 0)).masked_fill_(future, -torch.inf)
        weights = torch.cat([scores, branch_scores.transpose(0, 1)], 2).softmax(2)  # [heads, queries, keys]
        on_context, on_branch = torch.split(weights, [len(keys), len(branch_kv)], 2)
        outputs.append((on_context @ values.transpose(0, 1)).transpose(0, 1))
        branch_weights.append(on_branch.transpose(0, 1))
    out, weights = torch.cat(outputs), torch.cat(branch_weights)
    for depth, (_, values) in enumerate(branch_kv):
        out = out + weights[:, :, depth, None] * values
    return out.flatten(1)


def _padded_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    dtype = matmul_dtype(x.device)
    if missing := -len(x) % _ROW_MULTIPLE:
        return _padded_linear(functional.pad(x.to(dtype), (0, 0, 0, missing)), weight, bias)[: len(x)]
    return functional.linear(x.to(dtype), weight.to(dtype), bias.to(dtype))


def _round_down(count: int) -> int:
    """Dropping a few of many rows is cheaper than padding them."""
    return count - count % _ROW_MULTIPLE if count > 4 * _ROW_MULTIPLE else count
