"""`foretell train label-context`: what a frozen CTC checkpoint needs to stream well, in three stages.

First the adapters learn from audio. Then the head's language model learns from text. Last, the rest of the
head learns by the CTC loss over whole utterances, with the acoustic model's own greedy labels as each block's
history, mistakes included.
"""

import logging
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.api.errors import InputError, ModelError, OptionError
from foretell.api.options import SAMPLE_RATE
from foretell.asr.ctc.label_context import KIND, BlockCorrector, LabelContextHead, LabelContextModel
from foretell.asr.ctc.lm import LabelLM, Lstm
from foretell.asr.ctc.search import collapse
from foretell.asr.ctc.streaming import BLOCKS, default_prefix_kv
from foretell.asr.ctc.tokenizer import CtcTokenizer, to_sentence_case
from foretell.media.source import read_samples
from foretell.models.checkpoint import Checkpoint
from foretell.models.wav2vec2 import MODEL_TYPES, Adapters, BlockEncoder, Wav2Vec2, Window
from foretell.models.weights import fingerprint
from foretell.training.asr.adapters import AdapterTrainer
from foretell.training.asr.label_context_data import (
    TrainingExample,
    encode_recordings,
    read_manifest,
    tokenize_rows,
)
from foretell.training.data import digest
from foretell.training.loop import Hyperparameters, fit
from foretell.training.metrics import word_errors
from foretell.training.run import Result, Run

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"

_ADAPTER_HPARAMS, _MAX_ADAPTER_STEPS = Hyperparameters(epochs=1, batch_size=1, lr=4e-3), 520
_LM_HPARAMS, _LM_LENGTH = Hyperparameters(epochs=6, batch_size=32, lr=6e-3, weight_decay=0.1), 48
HPARAMS = Hyperparameters(epochs=2, batch_size=8, lr=1.5e-3, weight_decay=0.1)
_HISTORY_DROPOUT = 0.1  # the share of windows that train with no history, so that the ablation is fair
_VAL_SHARE, _MAX_VAL_RECORDINGS = 0.2, 100
_LAIL_WEIGHT, _LAIL_HALVINGS, _LAIL_MAX_TOKENS = 0.3, 5, 64


def train(run: Run, lail: str | None = None) -> Result:
    """`lail` names a language model whose loss is added. The manifest's first recordings are held out."""
    manifest = read_manifest(run.folder)
    checkpoint = Checkpoint(run.model.model or DEFAULT_MODEL)
    if checkpoint.config.get("model_type") not in MODEL_TYPES:
        raise ModelError(
            f"label context is for a wav2vec2 or HuBERT checkpoint, which {checkpoint.name} is not"
        )
    model, model_id = Wav2Vec2(checkpoint, run.backend()), fingerprint(checkpoint)
    tokenizer = CtcTokenizer(checkpoint, model.vocab_size)
    rows = list(tokenize_rows(manifest, tokenizer))
    torch.manual_seed(run.seed)
    lail_loss = LailLoss(lail, LabelContextHead.FEATURES) if lail else None

    transcribed = [row for row in rows if row.audio and row.labels]
    if len(transcribed) < 2:
        raise OptionError(f"{run.folder} has under two recordings with transcripts")
    num_val = min(int(_VAL_SHARE * len(transcribed)) + 1, _MAX_VAL_RECORDINGS)
    val_rows, train_rows = transcribed[:num_val], transcribed[num_val:]

    untranscribed = [row for row in rows if not row.labels]
    sources = [row.audio for row in untranscribed + train_rows if row.audio][:_MAX_ADAPTER_STEPS]
    early_state_path = partial(replace(run, epochs=None).state_path, KIND, model_id)  # --epochs is the head's
    adapter_state = early_state_path([digest(source) for source in sources])
    prefix_kv, adapters = _train_adapters(checkpoint, model, sources, run.seed, adapter_state)
    new_encoder = partial(BlockEncoder, model, BLOCKS, prefix_kv, adapters)
    cache = adapter_state.with_suffix(".features")
    val_set, train_set = (list(encode_recordings(new_encoder, x, cache)) for x in (val_rows, train_rows))
    if not train_set:
        raise OptionError(f"none of the recordings of {run.folder} that are for training can be read")
    torch.set_num_threads(model.backend.threads)

    # The head would trust a language model too much that had seen its transcripts, so they are a last resort.
    texts, transcripts = [row.labels for row in rows if row.audio is None], [e.labels for e in train_set]
    if len(texts) < len(transcripts):
        texts += transcripts
    sentences = [text for text in texts if tokenizer.space in text] or texts
    lstm = _train_language_model(sentences, tokenizer, run.seed, early_state_path(sentences))
    language_model = LabelLM(lstm, *_lexicon(texts, tokenizer.space), tokenizer.space)

    torch.manual_seed(run.seed)
    head = LabelContextHead(language_model, model.config.hidden_size, tokenizer.blank)
    head_state = run.state_path(KIND, adapter_state.name, texts, transcripts, lail)
    _train_head(head, lail_loss, train_set, tokenizer, run, head_state)

    frames = sum(int(example.features["sizes"].sum()) for example in train_set)
    result = {
        "hours": round(frames * model.config.hop_length / SAMPLE_RATE / 3600, 2),
        "held_out_words": sum(example.labels.count(tokenizer.space) + 1 for example in val_set),
        "errors_without_head": sum(_errors(e, tokenizer, lambda window: window.logits) for e in val_set),
        "errors_with_history_blanked": sum(
            _errors(e, tokenizer, BlockCorrector(head, True)) for e in val_set
        ),
        "errors": sum(_errors(e, tokenizer, BlockCorrector(head)) for e in val_set),
    }
    tensors = LabelContextModel(BLOCKS, prefix_kv, adapters, head).tensors()
    run.save(KIND, model_id, vars(BLOCKS), tensors, model=checkpoint.name, lail=lail, result=result)
    return result


def _train_adapters(
    checkpoint: Checkpoint, model: Wav2Vec2, sources: Sequence[Path], seed: int, state_path: Path
) -> tuple[Tensor, Adapters]:
    torch.manual_seed(seed)
    trainer = AdapterTrainer(checkpoint, model, BLOCKS, default_prefix_kv(model))

    def loss_fn(step: int) -> Tensor:
        try:
            return trainer.loss(read_samples(sources[step]))
        except InputError as error:
            logger.warning("Skipping %r: %s", str(sources[step]), error)
            return 0 * trainer.up.sum()

    logger.info("Training the adapters on %d recordings", len(sources))
    fit(trainer, loss_fn, len(sources), _ADAPTER_HPARAMS, seed, state_path)
    prefix_kv, adapters = trainer.requires_grad_(False).export()
    return prefix_kv.to(model.backend.cache_dtype), adapters


def _train_language_model(
    texts: list[list[int]], tokenizer: CtcTokenizer, seed: int, state_path: Path
) -> Lstm:
    torch.manual_seed(seed)
    lstm, batch_size = Lstm(len(tokenizer)), _LM_HPARAMS.batch_size
    corpus = torch.tensor([label for labels in texts for label in (*labels, tokenizer.space)])

    def loss_fn(step: int) -> Tensor:
        starts = torch.randint(len(corpus), (batch_size, 1))
        labels = corpus[(starts + torch.arange(_LM_LENGTH)) % len(corpus)]
        # The sequences start anywhere, so the zero state comes to mean that nothing is known.
        outputs = functional.pad(lstm.lstm(lstm.embed(labels[:, :-1]))[0], (0, 0, 1, 0))
        return functional.cross_entropy(lstm.out(functional.dropout(outputs, 0.1)).mT, labels)

    logger.info("Training the language model on %d labels", len(corpus))
    steps = _LM_HPARAMS.epochs * len(corpus) // (batch_size * _LM_LENGTH) + 1
    fit(lstm, loss_fn, steps, _LM_HPARAMS, seed, state_path)
    return lstm


def _lexicon(texts: list[list[int]], space: int) -> tuple[Tensor, Tensor]:
    """The labels of every word, in sorted order and with a space after each, and each word's count."""
    counts = Counter(word for text in texts for word in "".join(map(chr, text)).split(chr(space)) if word)
    words = sorted(word + chr(space) for word in counts)
    labels = torch.tensor([*map(ord, "".join(words))], dtype=torch.int32)
    return labels, torch.tensor([counts[word[:-1]] for word in words], dtype=torch.int32)


def _train_head(
    head: LabelContextHead,
    lail_loss: "LailLoss | None",
    examples: Sequence[TrainingExample],
    tokenizer: CtcTokenizer,
    run: Run,
    state_path: Path,
) -> None:
    rng = random.Random(run.seed)
    inputs = [_head_inputs(head, example, rng) for example in examples]
    batches = run.batches(range(len(examples)), HPARAMS)

    def loss_fn(step: int) -> Tensor:
        total = torch.zeros(())
        for index in batches[step]:
            example = examples[index]
            logits, features = head(inputs[index], _stack([window.hidden for window in example.windows()]))
            in_block = torch.arange(BLOCKS.window) < example.features["sizes"][:, None]
            logprobs = logits[in_block].log_softmax(1)
            target = torch.tensor([*example.labels, tokenizer.space])
            lengths = torch.tensor(len(logprobs)), torch.tensor(len(target))
            total += functional.ctc_loss(logprobs, target, *lengths, head.blank, "sum", zero_infinity=True)
            if lail_loss and index == batches[step][0]:  # once a step, since the language model is slow
                text = to_sentence_case(tokenizer.decode(example.labels))
                total += _LAIL_WEIGHT * HPARAMS.batch_size * lail_loss(features[in_block], text)
        return total / HPARAMS.batch_size

    logger.info("Training the head on %d recordings", len(examples))
    fit(nn.ModuleList(filter(None, [head, lail_loss])), loss_fn, len(batches), HPARAMS, run.seed, state_path)


@torch.no_grad()
def _head_inputs(head: LabelContextHead, example: TrainingExample, rng: random.Random) -> Tensor:
    """[windows, frames, features]: the inputs that training does not change."""
    history, inputs = head.initial_history(), []
    for window in example.windows():
        visible = head.without_labels(history) if rng.random() < _HISTORY_DROPOUT else history
        inputs.append(head.input_features(window, visible))
        history = head.next_history(history, window, window.logits[: window.size].argmax(1).tolist())
    return _stack(inputs)


def _stack(windows: Sequence[Tensor]) -> Tensor:
    """The last window may be short, and is padded with its last frame."""
    return torch.stack([x[torch.arange(BLOCKS.window).clamp_max(len(x) - 1)] for x in windows])


@torch.no_grad()
def _errors(example: TrainingExample, tokenizer: CtcTokenizer, logits: Callable[[Window], Tensor]) -> int:
    path = torch.cat([logits(window)[: window.size] for window in example.windows()]).argmax(1).tolist()
    hypothesis = tokenizer.decode(collapse(path, tokenizer.blank, tokenizer.blank))
    return word_errors(tokenizer.decode(example.labels).split(), hypothesis.split())


class LailLoss(nn.Module):
    """LAIL's loss (arXiv:2506.22846): a frozen language model predicts the transcript from inner features.

    In the paper, connectors read several layers of an encoder that is being trained. Here the acoustic model
    is frozen, so one connector reads the head's own last layer. It is discarded after training.
    """

    def __init__(self, name: str, width: int) -> None:
        super().__init__()
        try:
            from transformers import AutoModelForCausalLM  # our own forward pass has no gradients
        except ImportError as error:
            raise ModelError("LAIL's loss needs transformers: pip install transformers") from error
        checkpoint = Checkpoint(name)
        self._tokenizer = checkpoint.tokenizer()
        try:
            model = AutoModelForCausalLM.from_pretrained(
                checkpoint.folder, dtype=torch.float32, use_safetensors=True
            )
        except (OSError, ValueError) as error:
            raise ModelError(f"{name} is not a causal language model: {error}") from error
        self._frozen = (model.requires_grad_(False),)  # in a tuple, so that it is not trained or saved
        layers = [x for _ in range(_LAIL_HALVINGS) for x in (nn.Conv1d(width, width, 3, 2, 1), nn.GELU())]
        self.connector = nn.Sequential(*layers, nn.Conv1d(width, model.config.hidden_size, 1))

    def forward(self, features: Tensor, text: str) -> Tensor:
        """The mean loss of a token of `text`, given [frames, width]."""
        (model,) = self._frozen
        tokens = torch.tensor(self._tokenizer.encode(text, add_special_tokens=False).ids[:_LAIL_MAX_TOKENS])
        inputs = torch.cat([self.connector(features.T).T, model.get_input_embeddings()(tokens[:-1])])
        logits = model(inputs_embeds=inputs[None], logits_to_keep=len(tokens), use_cache=False).logits[0]
        return functional.cross_entropy(logits, tokens)
