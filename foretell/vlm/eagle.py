"""The trained drafter: one decoder layer that predicts the target's next features, as in EAGLE."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from foretell.api.errors import ModelError
from foretell.api.vision import DraftVisual
from foretell.decoding.draft import ROOT, Draft, Verdict, grow_tree
from foretell.kernels import Activation, Linear, Norm, TreeBatch
from foretell.kernels.torch.decoder import apply_rope
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import Llama, LlamaConfig
from foretell.models.rope import RotaryEmbedding, inverse_frequencies
from foretell.models.weights import SHIPPED_FOLDER, Weights
from foretell.vlm.compressor import Compressor, text_rows
from foretell.vlm.model import PrefillOutput

KIND = "eagle"
SHIPPED = SHIPPED_FOLDER / "eagle-smolvlm-500m.safetensors"
HEAD_SIZE, EPS = 64, 1e-6

_TOP_K, _FRONTIER, _MAX_DEPTH = 6, 4, 8
# The least path probability at which a node is drafted, a node is expanded, and a frontier is worth a step.
_MIN_DRAFT, _MIN_EXPAND, _MIN_FRONTIER = 0.03, 0.08, 0.3


@dataclass(frozen=True)
class EagleConfig:
    """The drafter's sizes. Its file records them under these names."""

    width: int
    heads: int
    inner: int
    """The hidden size of each gated MLP."""
    mlps: int
    ahead: int
    """Extra output heads, which guess further tokens in the same pass."""

    @classmethod
    def for_target(cls, target_width: int) -> "EagleConfig":
        """Two thirds as wide as the target."""
        units = max(target_width * 2 // 3 // HEAD_SIZE, 1)
        return cls(units * HEAD_SIZE, math.ceil(0.6 * units), round(2.2 * units) * HEAD_SIZE, mlps=2, ahead=2)

    def rope(self, positions: int, device: torch.device) -> RotaryEmbedding:
        return RotaryEmbedding(
            inverse_frequencies(HEAD_SIZE, 10_000), positions, self.heads, self.heads, device
        )


class EagleModel:
    """The drafter's layer on a back end's kernels. All generations share it."""

    def __init__(self, weights: Weights, checkpoint: Checkpoint, target: Llama) -> None:
        self.backend, self._target = target.backend, target
        try:
            self.config = EagleConfig(**weights.settings)
            self._load(weights.tensors, checkpoint)
        except (KeyError, TypeError, RuntimeError) as error:
            raise ModelError(f"the drafter's file does not hold a whole drafter: {error}") from error
        self._rope = self.config.rope(min(target.config.max_positions, target.pool.rows), self.backend.device)

    def _load(self, tensors: dict[str, Tensor], checkpoint: Checkpoint) -> None:
        backend, config = self.backend, self.config
        norm = Norm(torch.ones(config.width), None, EPS)

        def linear(name: str, norm: Norm | None = None, activation: Activation | None = None) -> Linear:
            return backend.linear(tensors[f"{name}.weight"], tensors[f"{name}.bias"], norm, activation)

        self._feature_proj, self._hidden_proj = linear("enter"), linear("carry")
        self._qkv, self._out = linear("qkv", norm), linear("out")
        self._mlps = [(linear(f"up.{i}", norm, "swiglu"), linear(f"down.{i}")) for i in range(config.mlps)]
        mean, std = tensors["mean"], tensors["deviation"]
        self._shift, self._scale = backend.place(-mean / std), backend.place(1 / std)
        self._vocabulary: list[int] = tensors["vocabulary"].tolist()
        head, bias = output_head(checkpoint, tensors["vocabulary"], mean, std)
        self._heads = [
            backend.linear(
                head @ tensors[f"guess.{i}.weight"], head @ tensors[f"guess.{i}.bias"] + bias, norm
            )
            for i in range(1 + config.ahead)
        ]
        self.compressor = Compressor(config.width).requires_grad_(False)
        self.compressor.load_state_dict({n: tensors[f"compressor.{n}"] for n in self.compressor.state_dict()})
        self.compressor.to(backend.device, backend.dtype)

    def embed_features(self, features: Tensor, tokens: list[int]) -> Tensor:
        """Inputs [rows, width] from the target's features, each with the token that follows it."""
        standardized = torch.addcmul(self._shift, _norm(features).flatten(1), self._scale)
        return self._feature_proj(torch.cat([standardized, self._embed(tokens)], 1))

    def embed_hidden(self, hidden: Tensor, tokens: list[int]) -> Tensor:
        """Inputs from the drafter's own hidden states, for drafted tokens that have no features yet."""
        return self._hidden_proj(torch.cat([_norm(hidden), self._embed(tokens)], 1))

    def project(self, x: Tensor, positions: list[int]) -> Tensor:
        """[rows, 3, heads, head size]: queries, keys and values. One position stands for all rows."""
        qkv = self._qkv(x)
        apply_rope(qkv, self._rope.freqs_cis(torch.tensor(positions, device=self.backend.device)))
        return qkv.view(len(x), 3, self.config.heads, HEAD_SIZE)

    def forward(self, x: Tensor, qkv: Tensor, cache: Tensor, tree: TreeBatch) -> Tensor:
        """The hidden states of `x`, which are the last rows of the tree whose projections are `qkv`."""
        q, k, v = qkv.unbind(1)
        x = self._out(self.backend.tree_attention(q, k, v, cache, tree)[-len(x) :], x)
        for up, down in self._mlps:
            x = down(up(x), x)
        return x

    def top_tokens(self, hidden: Tensor, ahead: int = 0) -> list[list[tuple[int, float]]]:
        """For each row, the likeliest tokens `ahead` places after the next one, with their probabilities."""
        probs, columns = self._heads[ahead](hidden).softmax(1).topk(_TOP_K)
        return [
            [(self._vocabulary[column], prob) for column, prob in zip(*row, strict=True)]
            for row in zip(columns.tolist(), probs.tolist(), strict=True)
        ]

    def _embed(self, tokens: list[int]) -> Tensor:
        return _norm(self._target.embed(torch.tensor(tokens, device=self.backend.device)))


def output_head(
    checkpoint: Checkpoint, vocabulary: Tensor, mean: Tensor, std: Tensor
) -> tuple[Tensor, Tensor]:
    """The weight and bias that take the target's last hidden state, standardised, to its logits."""
    config = LlamaConfig.from_checkpoint(checkpoint)
    head = checkpoint[config.lm_head_key][vocabulary].float() * checkpoint[f"{config.prefix}norm.weight"]
    head -= head.mean(0)  # changes no probability, and keeps the logits small enough for bf16
    return head * std[-config.hidden_size :], head @ mean[-config.hidden_size :]


def _norm(x: Tensor) -> Tensor:
    return rms_norm(x, x.shape[-1:], eps=EPS)


class EagleDrafter:
    """One generation's drafter. Its trees grow as EAGLE-2's do, but only as deep as they stay likely."""

    def __init__(
        self,
        model: EagleModel,
        tokens: Sequence[int],
        tiles: Mapping[int, int],
        prefill: PrefillOutput,
        capacity: int,
        visual: DraftVisual = "gate",
    ) -> None:
        """Caches the prompt `tokens`. `tiles` maps first rows to lengths, and `capacity` is the target's."""
        self._model = model
        x = model.embed_features(prefill.features, list(tokens[1:]))
        operator = model.compressor.choose(x, tiles) if visual == "gate" else visual
        compressed = model.compressor(operator, x, tiles, prefill.attention)
        x = torch.cat([compressed, x[text_rows(tiles, len(x))[:-1].to(x.device)]])

        # The drafter counts its own positions: the visual rows share the first, however many they are.
        self._num_visual, self._length = len(compressed), 0
        rows = len(x) + capacity - len(prefill.features) + _FRONTIER * _MAX_DEPTH + 1
        self._cache = x.new_empty(2, model.config.heads, rows, HEAD_SIZE, dtype=model.backend.cache_dtype)
        self._append(x)
        self._pending = [prefill.features[-1:]]
        """The target's features for the tokens that the drafter has not cached yet."""

    def observe(self, verdict: Verdict) -> None:
        assert verdict.features is not None
        self._pending.append(verdict.features[verdict.path])

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        model, draft = self._model, Draft()
        hidden, qkv = self._catch_up(tokens)
        # The expanded nodes are a tree of their own, whose root is the newest cached row.
        parents, rows = [-1], {ROOT: 0}
        frontier, path_probs = [ROOT], {ROOT: 1.0}
        for depth in range(1, _MAX_DEPTH + 1):
            first = len(draft)
            for parent, children in zip(frontier, model.top_tokens(hidden), strict=True):
                for token, prob in children:
                    if (path_prob := path_probs[parent] * prob) >= _MIN_DRAFT:
                        path_probs[draft.add(token, parent, prob)] = path_prob
            best = sorted(range(first, len(draft)), key=path_probs.__getitem__, reverse=True)[:_FRONTIER]
            best = [node for node in best if path_probs[node] >= _MIN_EXPAND]
            if depth == min(_MAX_DEPTH, limit) or sum(path_probs[node] for node in best) < _MIN_FRONTIER:
                break
            above = [frontier.index(draft.parents[node]) for node in best]
            x = model.embed_hidden(hidden[above], [draft.tokens[node] for node in best])
            for node in (frontier := best):
                rows[node] = len(parents)
                parents.append(rows[draft.parents[node]])
            qkv = torch.cat([qkv, model.project(x, [self._length - 1 - self._num_visual + depth])])
            hidden = self._forward(x, qkv, parents)
        return draft

    def _catch_up(self, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Cache the tokens accepted since the last draft. Returns the newest one's hidden state and qkv."""
        if self._pending:  # empty when a failed pass is repeated
            features = self._pending[0] if len(self._pending) == 1 else torch.cat(self._pending)
            x = self._model.embed_features(features, list(tokens[-len(features) :]))
            qkv, self._pending = self._append(x)[-1:], []
            self._newest = self._forward(x[-1:], qkv, [-1]), qkv
        return self._newest

    def _append(self, x: Tensor) -> Tensor:
        """Cache the keys and values of `x`. With one layer, they need no attention."""
        start, self._length = self._length, self._length + len(x)
        qkv = self._model.project(x, [max(row - self._num_visual, 0) for row in range(start, self._length)])
        self._cache[:, :, start : self._length] = qkv[:, 1:].permute(1, 2, 0, 3)
        return qkv

    def _forward(self, x: Tensor, qkv: Tensor, parents: list[int]) -> Tensor:
        tree = TreeBatch([parents], [0], [self._length - 1], x.device)
        return self._model.forward(x, qkv, self._cache, tree)


class FlashDrafter(EagleDrafter):
    """Several tokens from one pass of the drafter, as in FLASH, but from extra heads and not placeholders.

    A later token is guessed without the ones before it, so these drafts are cheaper and less often right.
    """

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        hidden, _ = self._catch_up(tokens)
        levels = [self._model.top_tokens(hidden, ahead)[0] for ahead in range(1 + self._model.config.ahead)]

        def expand(depth: int) -> list[tuple[int, float, int]]:
            return [(token, prob, depth + 1) for token, prob in levels[depth]] if depth < len(levels) else []

        return grow_tree(0, expand, limit)
