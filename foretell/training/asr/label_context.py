"""`foretell train label-context`: what a frozen CTC checkpoint needs to stream well, in three stages.

First the adapters learn from audio. Then the head's language model learns from text. Last, the rest of the
head learns by the CTC loss over whole utterances, with the acoustic model's own greedy labels as each block's
history, mistakes included.
"""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from foretell.api.errors import InputError, ModelError, OptionError
from foretell.asr.ctc.alphabet import Alphabet, as_prose
from foretell.asr.ctc.head import LabelContext
from foretell.asr.ctc.language import LanguageModel, Lstm, list_words
from foretell.asr.ctc.search import collapse
from foretell.asr.ctc.streaming import BLOCKS, Corrector, company
from foretell.asr.ctc.trained import KIND, Trained
from foretell.asr.recordings import read_samples
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.wav2vec2 import MODEL_TYPES, Adapters, BlockEncoder, Wav2Vec2, Window
from foretell.models.weights import Weights, fingerprint
from foretell.training.asr import lail as lail_loss
from foretell.training.asr.corpus import Heard, encode_rows, hear, read_manifest
from foretell.training.asr.tuning import Tuner
from foretell.training.cache import FeatureCache, digest
from foretell.training.loop import fit, schedule
from foretell.training.run import Run

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
EPOCHS, _BATCH, _RATE, _DECAY = 2, 8, 1.5e-3, 0.1

_TUNING_STEPS, _TUNING_RATE = 520, 4e-3
_TEXT_EPOCHS, _TEXT_BATCH, _TEXT_LENGTH, _TEXT_RATE = 6, 32, 48, 6e-3
_BLANKED = 0.1  # of the windows train without their history, so that the control is a fair one
_HELD_OUT, _MOST_HELD_OUT = 0.2, 100


def train(run: Run, lail: str | None = None) -> dict[str, Any]:
    """Write the weights to `run.output`, and return what was measured on the manifest's first recordings."""
    manifest = read_manifest(run.folder)
    checkpoint = Checkpoint(run.model.model or DEFAULT_MODEL)
    if checkpoint.config.get("model_type") not in MODEL_TYPES:
        raise ModelError(
            f"label context is for a wav2vec2 or HuBERT checkpoint, which {checkpoint.name} is not"
        )
    backend = select_backend(run.model.device, run.model.precision, run.model.threads)
    backend.claim_threads()
    model, identity = Wav2Vec2(checkpoint, backend), fingerprint(checkpoint)
    alphabet = Alphabet(checkpoint, model.vocab_size)
    rows = encode_rows(manifest, alphabet)
    torch.manual_seed(run.seed)
    teacher = [lail_loss.Lail(lail, LabelContext.FEATURES)] if lail else []

    transcribed = [row for row in rows if row.audio and row.labels]
    if len(transcribed) < 2:
        raise OptionError(f"{run.folder} has under two recordings with transcripts")
    held_out = min(int(_HELD_OUT * len(transcribed)) + 1, _MOST_HELD_OUT)

    untranscribed = [row for row in rows if not row.labels]
    sources = [row.audio for row in untranscribed + transcribed[held_out:] if row.audio][:_TUNING_STEPS]
    state = replace(run, epochs=None).state(KIND, identity, [digest(source) for source in sources])
    kept, adapters = _learn_audio(checkpoint, model, sources, run.seed, state)
    encoder = partial(BlockEncoder, model, BLOCKS, kept, adapters)
    cache = FeatureCache(state.with_suffix(".features"))
    tested, taught = (hear(encoder, part, cache) for part in (transcribed[:held_out], transcribed[held_out:]))
    if not taught:
        raise OptionError(f"none of the recordings of {run.folder} that are for training can be read")
    torch.set_num_threads(backend.threads)

    # A head learns to trust a language model too much if that has seen its transcripts.
    texts = [row.labels for row in rows if row.audio is None]
    if len(texts) < len(taught):
        texts += [example.labels for example in taught]
    lstm = _learn_text([text for text in texts if alphabet.space in text] or texts, alphabet, identity, run)
    language = LanguageModel(lstm, *list_words(texts, alphabet.space), alphabet.space)
    torch.manual_seed(run.seed)
    head = LabelContext(language, model.config.hidden_size, alphabet.blank)
    facts = (state.name, texts, [example.labels for example in taught], lail)
    _learn_blocks(nn.ModuleList([head, *teacher]), head, taught, alphabet, run, run.state(KIND, *facts))

    def errors(corrector: Callable[[], Callable[[Window], Tensor]]) -> int:
        return sum(_word_errors(example, corrector(), alphabet) for example in tested)

    frames = sum(int(example.stored["sizes"].sum()) for example in taught)
    result = {
        "hours": round(frames * model.config.hop_length / 16_000 / 3600, 2),
        "held_out_words": sum(example.labels.count(alphabet.space) + 1 for example in tested),
        "errors_without_head": errors(lambda: lambda window: window.logits),
        "errors_with_history_blanked": errors(lambda: Corrector(head, blank_history=True)),
        "errors": errors(lambda: Corrector(head)),
    }
    about = {"model": checkpoint.name, "data": run.credit, "lail": lail, "result": result}
    Weights(KIND, identity, vars(BLOCKS), about, Trained(BLOCKS, kept, adapters, head).tensors()).save(
        run.output
    )
    return result


def _learn_audio(
    checkpoint: Checkpoint, model: Wav2Vec2, sources: Sequence[Path], seed: int, state: Path
) -> tuple[Tensor, Adapters]:
    """One step for each recording."""
    torch.manual_seed(seed)
    tuner = Tuner(checkpoint, model, BLOCKS, company(model))

    def loss(step: int) -> Tensor:
        try:
            return tuner.loss(read_samples(sources[step]))
        except InputError as error:
            logger.warning("Skipping %r: %s", str(sources[step]), error)
            return 0 * tuner.up.sum()

    logger.info("Training the adapters on %d recordings", len(sources))
    fit(tuner, loss, steps=len(sources), rate=_TUNING_RATE, decay=0.0, seed=seed, state=state)
    kept, adapters = tuner.requires_grad_(False).export()
    return kept.to(model.backend.cache_dtype), adapters


def _learn_text(texts: Sequence[list[int]], alphabet: Alphabet, identity: str, run: Run) -> Lstm:
    torch.manual_seed(run.seed)
    model, state = Lstm(len(alphabet)), replace(run, epochs=None).state(KIND, identity, texts)
    text = torch.tensor([label for labels in texts for label in (*labels, alphabet.space)])
    offsets = torch.arange(_TEXT_LENGTH)

    def loss(step: int) -> Tensor:
        return model.loss(text[(torch.randint(len(text), (_TEXT_BATCH, 1)) + offsets) % len(text)])

    logger.info("Training the language model on %d labels", len(text))
    steps = _TEXT_EPOCHS * len(text) // (_TEXT_BATCH * _TEXT_LENGTH) + 1
    fit(model, loss, steps=steps, rate=_TEXT_RATE, decay=_DECAY, seed=run.seed, state=state)
    return model


def _learn_blocks(
    parts: nn.ModuleList,
    head: LabelContext,
    examples: Sequence[Heard],
    alphabet: Alphabet,
    run: Run,
    state: Path,
) -> None:
    generator = random.Random(run.seed)
    described = [_describe(head, example, generator) for example in examples]
    batches = schedule(range(len(examples)), run.epochs or EPOCHS, _BATCH, run.seed)

    def loss(step: int) -> Tensor:
        total = torch.zeros(())
        for number in batches[step]:
            example = examples[number]
            logits, features = head(
                described[number], _stack([window.hidden for window in example.windows()])
            )
            in_block = torch.arange(BLOCKS.window) < example.stored["sizes"][:, None]
            logprobs, target = (
                logits[in_block].log_softmax(1),
                torch.tensor([*example.labels, alphabet.space]),
            )
            lengths = torch.tensor(len(logprobs)), torch.tensor(len(target))
            total += functional.ctc_loss(
                logprobs, target, *lengths, alphabet.blank, "sum", zero_infinity=True
            )
            if len(parts) > 1 and number == batches[step][0]:  # the language model is dear
                text = as_prose(alphabet.spell(example.labels))
                total += lail_loss.WEIGHT * _BATCH * parts[1](features[in_block], text)
        return total / _BATCH

    logger.info("Training the head on %d recordings", len(examples))
    fit(parts, loss, steps=len(batches), rate=_RATE, decay=_DECAY, seed=run.seed, state=state)


@torch.no_grad()
def _describe(head: LabelContext, example: Heard, generator: random.Random) -> Tensor:
    history, described = head.begin(), []
    for window in example.windows():
        blanked = generator.random() < _BLANKED
        described.append(head.describe(window, head.blanked(history) if blanked else history))
        history = head.advance(history, window, window.logits[: window.size].argmax(1).tolist())
    return _stack(described)


def _stack(windows: Sequence[Tensor]) -> Tensor:
    """The last window may be short, and is filled with its last frame."""
    return torch.stack([x[torch.arange(BLOCKS.window).clamp_max(len(x) - 1)] for x in windows])


@torch.no_grad()
def _word_errors(example: Heard, correct: Callable[[Window], Tensor], alphabet: Alphabet) -> int:
    path = torch.cat([correct(window)[: window.size] for window in example.windows()]).argmax(1).tolist()
    written = alphabet.spell(collapse(path, alphabet.blank, alphabet.blank)).split()
    row = list(range(len(written) + 1))  # edit distances
    for word in alphabet.spell(example.labels).split():
        above, row = row, [row[0] + 1]
        for index, other in enumerate(written):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[-1] + 1))
    return row[-1]
