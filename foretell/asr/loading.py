"""From a checkpoint and the process's options to a recognizer, with its drafter, head and language model."""

from pathlib import Path
from typing import NamedTuple

from foretell.api.errors import ModelError, OptionError
from foretell.api.options import ModelOptions
from foretell.asr.ctc import trained
from foretell.asr.ctc.recognizer import CtcRecognizer
from foretell.asr.fusion import Fusion
from foretell.asr.hybrid import decoder
from foretell.asr.hybrid.spelling import Spelling
from foretell.asr.recognizer import Recognizer
from foretell.asr.whisper.model import Whisper
from foretell.asr.whisper.recognizer import WhisperRecognizer
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.wav2vec2 import MODEL_TYPES
from foretell.models.weights import fitting_weights


class Loaded(NamedTuple):
    recognizer: Recognizer
    drafter: str
    helpers: tuple[str, ...]


def load_recognizer(checkpoint: Checkpoint, backend: Backend, options: ModelOptions) -> Loaded:
    """Call on the engine's thread."""
    kind = checkpoint.config.get("model_type")
    if kind not in ("whisper", *MODEL_TYPES):
        raise ModelError(
            f"{checkpoint.name} is not a Whisper, wav2vec2 or HuBERT checkpoint in transformers' layout "
            f"(its model_type is {kind!r})"
        )
    if kind == "whisper" and options.head is not None:
        raise OptionError(f"a label-context head is for a CTC model, and {checkpoint.name} is a Whisper")
    if kind != "whisper" and options.drafter is not None:
        raise OptionError(f"{checkpoint.name} is a CTC model, which takes no drafter")

    fusion = None if options.language_model is None else Fusion(Checkpoint(options.language_model), backend)
    helpers = () if fusion is None else (f"language model {fusion.name}",)
    if kind == "whisper":
        whisper, drafter = _load_whisper(checkpoint, backend, options.drafter)
        return Loaded(WhisperRecognizer(whisper, fusion), drafter, helpers)
    weights = fitting_weights(checkpoint, trained.KIND, trained.SHIPPED, options.head)
    context = "label context" if weights else "no label context: no trained head fits this checkpoint"
    return Loaded(CtcRecognizer(checkpoint, backend, weights, fusion), "", (context, *helpers))


def _load_whisper(checkpoint: Checkpoint, backend: Backend, drafter: str | None) -> tuple[Whisper, str]:
    is_file = drafter is not None and (
        Path(drafter).expanduser().is_file() or drafter.endswith(".safetensors")
    )
    weights = fitting_weights(checkpoint, decoder.KIND, decoder.SHIPPED, drafter if is_file else None)
    whisper = Whisper(checkpoint, backend)
    if weights is not None:
        whisper.fast = decoder.FastDecoder(weights, checkpoint, backend, Spelling(whisper.vocabulary))
    if drafter is None or is_file:
        return whisper, "hybrid" if weights else "model-free: no trained drafter fits this checkpoint"

    whisper.small, _ = _load_whisper(Checkpoint(drafter), backend, None)
    if not whisper.vocabulary.spells_like(whisper.small.vocabulary):
        raise ModelError(f"{drafter} cannot draft for {checkpoint.name}: their vocabularies differ")
    return whisper, drafter
