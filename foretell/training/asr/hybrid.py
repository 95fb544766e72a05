"""`foretell train hybrid`: a fast decoder that drafts for a Whisper checkpoint, from audio alone."""

import logging
from collections import Counter
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.api.errors import OptionError
from foretell.api.modalities import ASR
from foretell.api.options import SAMPLE_RATE
from foretell.asr.hybrid.decoder import KIND, TokenRoles
from foretell.asr.hybrid.network import (
    BEFORE,
    SPAN,
    LayerShape,
    Network,
    SlotOutputs,
    find_onsets,
    layer_shapes,
)
from foretell.asr.whisper.audio import SAMPLES_PER_POSITION
from foretell.asr.whisper.model import Whisper
from foretell.decoding.engine import Engine
from foretell.decoding.jobs import Job
from foretell.kernels import Linear, Norm
from foretell.models.checkpoint import Checkpoint
from foretell.models.weights import fingerprint
from foretell.models.whisper import load_lm_head
from foretell.training.asr.hybrid_data import IGNORE, Batch, Dataset, DraftVocabulary, pseudo_label
from foretell.training.data import find_inputs
from foretell.training.loop import Hyperparameters, fit
from foretell.training.metrics import accuracy
from foretell.training.run import Result, Run

logger = logging.getLogger(__name__)

HPARAMS = Hyperparameters(epochs=5, batch_size=8, lr=2e-3, weight_decay=0.05)
_VAL_SHARE, _MAX_VAL_UTTERANCES = 0.03, 200
_MIN_LANGUAGE_SHARE = 0.05  # of the utterances, for the decoder to draft in that language
_FREQUENT_TOKENS, _SAMPLED_TOKENS = 768, 768  # in each step's softmax, besides the batch's own targets
_ONSET_SIGMA, _MAX_ONSET_ERROR = 0.9, 3.0  # in frames
_DROPOUT = 0.1
_HIDDEN_WEIGHT = 6.0  # of the loss on Whisper's last hidden state, which teaches more than its token does
_POSITION_SCALE = 8.0  # the pooling's position biases are logits, and must move faster than weights


def train(run: Run) -> Result:
    sources = find_inputs(run.folder, "recordings")
    checkpoint, backend = Checkpoint(run.model.model or ASR.default_model), run.backend()
    model_id, device, engine = fingerprint(checkpoint), backend.device, Engine()

    def load() -> Job[Whisper]:
        backend.claim_threads()
        yield None
        return Whisper(checkpoint, backend)

    try:
        whisper = engine.submit(load()).result()
        examples = pseudo_label(engine, whisper, sources, run.work / f"{KIND}-1-{model_id}")
    finally:
        engine.close()
    dataset = Dataset(examples, TokenRoles(whisper.tokenizer))
    if len(dataset) < 2:
        raise OptionError(f"{run.folder} has under two utterances of clear speech in a script with spaces")
    num_val = min(int(_VAL_SHARE * len(dataset)) + 1, _MAX_VAL_UTTERANCES)
    hours = sum(len(example["audio"]) for example in examples) * SAMPLES_PER_POSITION / SAMPLE_RATE / 3600
    logger.info("Training on %d utterances, %.1f hours", len(dataset), hours)

    torch.set_num_threads(backend.threads)
    torch.manual_seed(run.seed)
    trainer = HybridTrainer(*load_lm_head(checkpoint), dataset.vocabulary).to(device)
    batches = run.batches(range(num_val, len(dataset)), HPARAMS)

    def loss_fn(step: int) -> Tensor:
        return trainer.loss(dataset.batch(batches[step], device, shift=step % 2))

    state_path = run.state_path(KIND, model_id, [targets.tolist() for targets in dataset.targets])
    fit(trainer, loss_fn, len(batches), HPARAMS, run.seed, state_path)

    codes = {token: code for code, token in whisper.tokenizer.language_tokens.items()}
    counts = Counter(codes[int(example["language"])] for example in examples)
    languages = sorted(code for code, count in counts.items() if count >= _MIN_LANGUAGE_SHARE * len(examples))
    hits = trainer.evaluate(dataset.batch(range(num_val), device))
    result = {
        "hours": round(hours, 2),
        "languages": languages,
        "held_out_tokens": len(hits),
        "first_guess_right": accuracy(hits, 1),
        "among_three_guesses": accuracy(hits, 3),
    }
    run.save(KIND, model_id, {"languages": languages}, trainer.export(), model=checkpoint.name, result=result)
    return result


class _Layer(nn.Linear):
    """A trainable stand-in for a back end's fused linear layer."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape.inputs, shape.outputs)
        self._shape = shape

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = super().forward(functional.layer_norm(x, x.shape[1:]) if self._shape.norm else x)
        y = functional.gelu(y) if self._shape.gelu else y
        return y if residual is None else y + residual


def _dropout(x: Tensor) -> Tensor:
    """Dropout from a few masks that the rows share. On a CPU, one mask for each row costs a layer's time."""
    masks = (torch.rand(8, x.shape[1], device=x.device) > _DROPOUT) / (1 - _DROPOUT)
    return x * masks[torch.randint(len(masks), (len(x),))]


class HybridTrainer(nn.Module):
    """The fast decoder with trainable layers, and its loss."""

    def __init__(self, embeddings: Tensor, norm: Norm, vocabulary: DraftVocabulary) -> None:
        """`embeddings` and `norm` are Whisper's own output head, which stays frozen."""
        super().__init__()
        self._vocabulary = vocabulary
        shapes = layer_shapes(embeddings.shape[1], len(vocabulary.joined), len(vocabulary.marks))
        self.layers = nn.ModuleDict({name: _Layer(shape) for name, shape in shapes.items()})
        nn.init.constant_(cast(Tensor, self.layers["scores"].bias), -2.0)  # it starts with few onsets
        # The four pooling heads start on a token's beginning, its whole, its end and what follows it.
        offset, to_end = torch.arange(SPAN) - float(BEFORE), torch.arange(-SPAN, SPAN).float()
        inside, before_end = offset.clamp_max(0), -to_end.clamp_min(0)
        pools = [
            (-((offset - 1.5) ** 2) / 6, before_end / 2),
            (inside, before_end),
            (inside / 2, -((to_end + 1.5) ** 2) / 10),
            (0 * offset, -((to_end - 2) ** 2) / 20),
        ]
        self.places = nn.Parameter(torch.stack([*map(torch.cat, pools)], 1).clamp_min(-8) / _POSITION_SCALE)
        self.bias = nn.Parameter(torch.zeros(len(vocabulary.spoken)))
        self.embeddings = nn.Buffer(embeddings[vocabulary.spoken].float() * norm.weight, persistent=False)

    def export(self) -> dict[str, Tensor]:
        """The tensors of the drafter's file."""
        ids = {name: torch.tensor(x, dtype=torch.int32) for name, x in self._vocabulary._asdict().items()}
        return {**self.state_dict(), **ids, "places": self.places * _POSITION_SCALE}

    def forward(self, batch: Batch) -> tuple[Tensor, SlotOutputs, Tensor]:
        """Return each frame's onset logit, each slot's predictions, and each slot's piece or `IGNORE`.

        The slots are the onsets that it detects, so that it learns to reject false ones, and those it missed.
        """
        layers = cast(dict[str, Linear], dict(self.layers))
        dropout = _dropout if self.training else nn.Identity()
        network = Network(layers, self.places * _POSITION_SCALE, len(self._vocabulary.joined), dropout)
        scores = network.score_frames(batch.frames)
        detected = find_onsets(scores[:, 0].detach())
        distances = (detected[:, None] - batch.onsets).abs()  # [detected, pieces]
        nearest, pieces = distances.argmin(0), torch.arange(len(batch.onsets), device=detected.device)
        matched = (distances.argmin(1)[nearest] == pieces) & (distances.amin(0) <= _MAX_ONSET_ERROR)
        assigned = torch.full_like(detected, IGNORE).index_put((nearest[matched],), pieces[matched])
        onsets, order = torch.cat([detected, batch.onsets[~matched].round().long()]).sort(stable=True)
        assigned = torch.cat([assigned, pieces[~matched]])[order]
        return scores[:, 0], network.predict_slots(batch.frames, scores, onsets), assigned

    def loss(self, batch: Batch) -> Tensor:
        onset_logits, slots, pieces = self(batch)
        real = pieces != IGNORE
        vectors, (spoken, joined, marks) = slots.embeddings[real], batch.targets[pieces[real]].unbind(1)
        steps = torch.arange(len(onset_logits), device=real.device)
        onset_labels = torch.exp(-(((steps[:, None] - batch.onsets).abs().amin(1) / _ONSET_SIGMA) ** 2) / 2)
        losses = (
            functional.binary_cross_entropy_with_logits(onset_logits, onset_labels, reduction="sum"),
            functional.binary_cross_entropy_with_logits(slots.presence, real.float(), reduction="sum"),
            self._sampled_softmax_loss(vectors[spoken != IGNORE], spoken[spoken != IGNORE]),
            _HIDDEN_WEIGHT * (vectors - batch.hidden[pieces[real]]).square().mean(1).sum(),
            functional.cross_entropy(slots.joined[real], joined, ignore_index=IGNORE, reduction="sum"),
            functional.cross_entropy(slots.marks[real], marks, ignore_index=IGNORE, reduction="sum"),
        )
        return torch.stack(losses).sum() / len(spoken)

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Tensor:
        """bool [pieces, 3]: which guess at each spoken token is right. A missed onset gets a slot too."""
        _, slots, pieces = self(batch)
        logits = functional.linear(slots.embeddings[pieces != IGNORE], self.embeddings, self.bias)
        return logits.topk(3).indices == batch.targets[pieces[pieces != IGNORE], :1]

    def _sampled_softmax_loss(self, vectors: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy over the frequent tokens, the targets and a weighted sample of the rest."""
        weights = torch.zeros(len(self.embeddings), device=vectors.device)
        share = min(_SAMPLED_TOKENS / len(weights), 1)
        weights[torch.rand_like(weights) < share] = 1 / share
        weights[:_FREQUENT_TOKENS] = weights[targets] = 1
        rows = weights.nonzero()[:, 0]
        logits = functional.linear(vectors, self.embeddings[rows], self.bias[rows] + weights[rows].log())
        return functional.cross_entropy(logits, torch.searchsorted(rows, targets), reduction="sum")
