"""The trained drafter: one decoder layer that predicts the target's next features, as in EAGLE."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.api.vision import DraftVisual
from foretell.decoding.draft import ROOT, Draft, Verdict, grow_tree
from foretell.decoding.drafters.grammar import GrammarGuide
from foretell.kernels import Activation, Linear, Norm, Rounding
from foretell.kernels.batch import upload
from foretell.kernels.torch.eagle import EPS, EagleLayer, EagleTree, Guess
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama import Llama, LlamaConfig
from foretell.models.rope import compute_freqs_cis, inverse_frequencies
from foretell.models.weights import SHIPPED_FOLDER, Weights
from foretell.vlm.compressor import Compressor, text_rows
from foretell.vlm.model import PrefillOutput

KIND = "eagle"
SHIPPED = SHIPPED_FOLDER / "eagle-smolvlm-500m.safetensors"
HEAD_SIZE = 64

_ROUNDING = Rounding(block_scales=True)  # whose C kernel reads weights the fastest for a few rows
_STEP_NODES, _MAX_STEPS = 6, 8  # a step reads the same weights for one node as for a few
_MAX_ROWS = _STEP_NODES * _MAX_STEPS  # the most drafted nodes that the drafter reads for one draft
# The least path probability at which a node is drafted, a node is expanded, and a step's nodes are worth it.
_MIN_DRAFT, _MIN_EXPAND, _MIN_STEP = 0.025, 0.05, 0.22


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

    def freqs_cis(self, positions: int) -> Tensor:
        """complex [positions, HEAD_SIZE / 2]: the rotations of its queries and keys."""
        return compute_freqs_cis(inverse_frequencies(HEAD_SIZE, 10_000), torch.arange(positions))


class EagleModel:
    """The drafter's layer on a back end's kernels. All generations share it."""

    def __init__(self, weights: Weights, checkpoint: Checkpoint, target: Llama) -> None:
        self.backend, self._target = target.backend, target
        try:
            self.config = EagleConfig(**weights.settings)
            self._load(weights.tensors, checkpoint)
        except (KeyError, TypeError, ValueError, IndexError, RuntimeError) as error:
            raise ModelError(f"the drafter's file does not hold a whole drafter: {error}") from error
        self.backend.compile_kernels(self.config.heads, self.config.heads, HEAD_SIZE)

    def _load(self, tensors: dict[str, Tensor], checkpoint: Checkpoint) -> None:
        backend, config, target = self.backend, self.config, self._target
        norm = Norm(torch.ones(config.width), None, EPS)

        def linear(name: str, norm: Norm | None = None, activation: Activation | None = None) -> Linear:
            return backend.linear(
                tensors[f"{name}.weight"], tensors[f"{name}.bias"], norm, activation, _ROUNDING
            )

        mean, std, vocabulary = tensors["mean"], tensors["deviation"], tensors["vocabulary"]
        head, bias = output_head(checkpoint, vocabulary, mean, std)
        self.heads = [
            backend.linear(
                head @ tensors[f"guess.{i}.weight"],
                head @ tensors[f"guess.{i}.bias"] + bias,
                norm,
                None,
                _ROUNDING,
            )
            for i in range(1 + config.ahead)
        ]
        """For the next token, and for those after it."""
        positions = min(target.config.max_positions, target.pool.rows) + _MAX_ROWS
        self.layer = EagleLayer(
            feature_proj=linear("enter"),
            hidden_proj=linear("carry"),
            qkv_proj=linear("qkv", norm),
            o_proj=linear("out"),
            mlps=[(linear(f"up.{i}", norm, "swiglu"), linear(f"down.{i}")) for i in range(config.mlps)],
            head=self.heads[0],
            scale=backend.place(1 / std).view(-1, target.config.hidden_size),
            shift=backend.place(-mean / std).view(-1, target.config.hidden_size),
            freqs_cis=config.freqs_cis(positions).to(backend.device),
            vocabulary=vocabulary,
            attention=backend.tree_attention,
        )
        self.step = backend.eagle_step(self.layer)
        self.compressor = Compressor(config.width).requires_grad_(False)
        self.compressor.load_state_dict({n: tensors[f"compressor.{n}"] for n in self.compressor.state_dict()})
        self.compressor.to(backend.device, backend.dtype)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """The target's embeddings, [tokens, target width]."""
        return self._target.embed(upload(tokens, self.backend.device))


def output_head(
    checkpoint: Checkpoint, vocabulary: Tensor, mean: Tensor, std: Tensor
) -> tuple[Tensor, Tensor]:
    """The weight and bias that take the target's last hidden state, standardised, to its logits."""
    config = LlamaConfig.from_checkpoint(checkpoint)
    head = checkpoint[config.lm_head_key][vocabulary].float() * checkpoint[f"{config.prefix}norm.weight"]
    head -= head.mean(0)  # changes no probability, and keeps the logits small enough for bf16
    return head * std[-config.hidden_size :], head @ mean[-config.hidden_size :]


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
        guide: GrammarGuide | None = None,
    ) -> None:
        """Caches the prompt `tokens`. `tiles` maps first rows to lengths, and `capacity` is the target's."""
        self._model, self._guide = model, guide
        x = model.layer.embed(prefill.features, model.embed(tokens[1:]))
        operator = model.compressor.choose(x, tiles) if visual == "gate" else visual
        compressed = model.compressor(operator, x, tiles, prefill.attention)
        x = torch.cat([compressed, x[text_rows(tiles, len(x))[:-1].to(x.device)]])

        # The drafter counts its own positions: the visual rows share the first, however many they are.
        self._num_visual, self._length = len(compressed), len(x)
        rows = len(x) + capacity - len(prefill.features) + _MAX_ROWS + 1
        self._cache = x.new_empty(2, model.config.heads, rows, HEAD_SIZE, dtype=model.backend.cache_dtype)
        # With one layer, keys and values need no attention.
        self._cache[:, :, : len(x)] = model.layer.project(x, self._positions(0, len(x)))[:, 1:].permute(
            1, 2, 0, 3
        )
        self._pending = [prefill.features[-1:]]
        """The target's features for the tokens that have come since the last draft."""
        self._features = prefill.features[:0]
        """Those that the last draft began with. Their rows follow the first `_length`."""

    def observe(self, verdict: Verdict) -> None:
        assert verdict.features is not None
        self._pending.append(verdict.features.index_select(0, upload(verdict.path, self._cache.device)))

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        model, draft, (tree, guesses) = self._model, Draft(), self._catch_up(tokens)
        rows, path_probs = {ROOT: len(tree.parents) - 1}, {ROOT: 1.0}  # by node of the draft
        expanded, leaves = [ROOT], list[int]()
        if guide := self._guide:
            guide.start(tokens, draft)
        for step in range(1, _MAX_STEPS + 1):
            for output, parent in enumerate(expanded):
                probs = {token: prob for at, token, prob in guesses if at == output}
                for token, prob in (guide.allowed(parent, probs) if guide else probs).items():
                    node, path_prob = draft.add(token, parent, prob), path_probs[parent] * prob
                    if path_prob < _MIN_EXPAND:
                        continue
                    if (leaf := guide.add_forced(node, limit) if guide else node) is not None:
                        path_probs[leaf] = path_prob
                        leaves.append(leaf)
            leaves.sort(key=path_probs.__getitem__, reverse=True)
            expanded, leaves = leaves[:_STEP_NODES], leaves[_STEP_NODES:]
            if step == min(_MAX_STEPS, limit) or sum(path_probs[node] for node in expanded) < _MIN_STEP:
                break
            # A run of forced tokens is read in the same step as its last node. The hidden states within it
            # are not known by then, so the one from before the run stands in for them.
            runs = [above for node in expanded for above in _unread_ancestors(draft, node, rows)]
            if len(tree.parents) + len(runs) + len(expanded) > len(tree.hidden):
                break
            for node in runs + expanded:
                rows[node], parent = len(tree.parents), rows[draft.parents[node]]
                tree.parents.append(parent)
                tree.positions.append(tree.positions[parent] + 1)
                if node in runs:
                    tree.hidden[rows[node]] = tree.hidden[parent]
            embeddings = model.embed([draft.tokens[node] for node in runs + expanded])
            guesses = model.step(tree, None, embeddings, [_MIN_DRAFT / path_probs[node] for node in expanded])
        return draft

    def _catch_up(self, tokens: Sequence[int]) -> tuple[EagleTree, list[Guess]]:
        """Start a tree with the chain of tokens that came since the last draft, and guess the next."""
        if self._pending:  # empty when a failed pass is repeated
            self._length += len(self._features)
            self._features = self._pending[0] if len(self._pending) == 1 else torch.cat(self._pending)
            self._pending = []
        model, count = self._model, len(self._features)
        hidden = self._features.new_empty(count + _MAX_ROWS, model.config.width)
        chain, positions = list(range(-1, count - 1)), self._positions(self._length, count)
        tree = EagleTree(self._cache, self._length, chain, positions, hidden)
        return tree, model.step(tree, self._features, model.embed(tokens[-count:]), [_MIN_DRAFT])

    def _positions(self, first_row: int, count: int) -> list[int]:
        return [max(row - self._num_visual, 0) for row in range(first_row, first_row + count)]


def _unread_ancestors(draft: Draft, node: int, read: Container[int]) -> list[int]:
    """From the top down."""
    ancestors = []
    while (node := draft.parents[node]) not in read:
        ancestors.append(node)
    return ancestors[::-1]


class FlashDrafter(EagleDrafter):
    """Several tokens from one pass of the drafter, as in FLASH, but from extra heads and not placeholders.

    A later token is guessed without the ones before it, so these drafts are cheaper and less often right.
    """

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        model, (tree, guesses) = self._model, self._catch_up(tokens)
        hidden = tree.hidden[len(tree.parents) - 1, None]
        levels = [guesses, *(model.layer.guesses(head(hidden), [_MIN_DRAFT]) for head in model.heads[1:]), []]
        return grow_tree(0, lambda depth: [(token, p, depth + 1) for _, token, p in levels[depth]], limit)
