"""Loading a checkpoint as a recognizer, with its drafter, head and language model."""

from pathlib import Path
from typing import NamedTuple

from foretell.api.errors import ModelError, OptionError
from foretell.api.options import FINAL_MODEL, ModelOptions
from foretell.asr.ctc import label_context
from foretell.asr.ctc.recognizer import CtcRecognizer
from foretell.asr.fusion import Fusion
from foretell.asr.hybrid import decoder
from foretell.asr.parakeet.heads import HEADS
from foretell.asr.parakeet.model import Parakeet
from foretell.asr.parakeet.recognizer import ParakeetRecognizer
from foretell.asr.recognizer import Recognizer
from foretell.asr.two_pass.recognizer import TwoPassRecognizer
from foretell.asr.whisper.model import Whisper
from foretell.asr.whisper.recognizer import WhisperRecognizer
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.wav2vec2 import MODEL_TYPES
from foretell.models.weights import fitting_weights


class LoadedRecognizer(NamedTuple):
    recognizer: Recognizer
    drafter: str
    helpers: tuple[str, ...]
    """With `drafter`, descriptions of the trained parts, for the start-up line."""
    final_model: str = ""


def load_recognizer(checkpoint: Checkpoint, backend: Backend, options: ModelOptions) -> LoadedRecognizer:
    """Call on the engine's thread."""
    model_type = checkpoint.config.get("model_type")
    if model_type not in FAMILIES:
        raise ModelError(
            f"{checkpoint.name} is not a Whisper, Parakeet, wav2vec2 or HuBERT checkpoint in transformers' "
            f"layout (its model_type is {model_type!r})"
        )
    if options.final_model is not None and model_type != "whisper":
        raise OptionError(f"a final model follows a Whisper, and {checkpoint.name} is not one")
    loaded = FAMILIES[model_type](checkpoint, backend, options)
    if options.language_model is None:
        return loaded
    loaded.recognizer.fusion = fusion = Fusion(Checkpoint(options.language_model), backend)
    return loaded._replace(helpers=(*loaded.helpers, f"language model {fusion.name}"))


def _ctc(checkpoint: Checkpoint, backend: Backend, options: ModelOptions) -> LoadedRecognizer:
    if options.drafter is not None:
        raise OptionError(f"{checkpoint.name} is a CTC model, which takes no drafter")
    weights = fitting_weights(checkpoint, label_context.KIND, label_context.SHIPPED, options.head)
    head = "label context" if weights else "no label context: no trained head fits this checkpoint"
    return LoadedRecognizer(CtcRecognizer(checkpoint, backend, weights), "", (head,))


def _whisper(checkpoint: Checkpoint, backend: Backend, options: ModelOptions) -> LoadedRecognizer:
    if options.head is not None:
        raise OptionError(f"a label-context head is for a CTC model, and {checkpoint.name} is a Whisper")
    whisper, drafter = _load_whisper(checkpoint, backend, options.drafter)
    if options.model is not None and options.final_model is None:
        return LoadedRecognizer(WhisperRecognizer(whisper), drafter, ())
    try:
        final = Checkpoint(options.final_model or FINAL_MODEL)
    except ModelError as error:
        raise ModelError(
            f"{error} (it writes the finals; `--model {checkpoint.name}` runs without it)"
        ) from error
    if final.config.get("model_type") not in HEADS:
        raise ModelError(f"a final model must be a Parakeet in transformers' layout, and {final.name} is not")
    if not (parakeet := Parakeet(final, backend)).languages:
        raise ModelError(f"the languages of {final.name} are not known, so it can run only alone, as `model`")
    recognizer = TwoPassRecognizer(whisper, checkpoint.name, parakeet)
    return LoadedRecognizer(recognizer, drafter, (f"finals by {final.name}",), final.name)


def _parakeet(checkpoint: Checkpoint, backend: Backend, options: ModelOptions) -> LoadedRecognizer:
    if options.drafter is not None or options.head is not None:
        raise OptionError(f"{checkpoint.name} is a Parakeet, which takes no drafter or label-context head")
    return LoadedRecognizer(ParakeetRecognizer(Parakeet(checkpoint, backend)), "", ())


FAMILIES = {"whisper": _whisper} | dict.fromkeys(HEADS, _parakeet) | dict.fromkeys(MODEL_TYPES, _ctc)
"""By `model_type`."""


def _load_whisper(checkpoint: Checkpoint, backend: Backend, drafter: str | None) -> tuple[Whisper, str]:
    is_file = drafter is not None and (
        Path(drafter).expanduser().is_file() or drafter.endswith(".safetensors")
    )
    weights = fitting_weights(checkpoint, decoder.KIND, decoder.SHIPPED, drafter if is_file else None)
    whisper = Whisper(checkpoint, backend)
    if weights is not None:
        roles = decoder.TokenRoles(whisper.tokenizer)
        whisper.fast_decoder = decoder.FastDecoder(weights, checkpoint, backend, roles)
    if drafter is None or is_file:
        return whisper, "hybrid" if weights else "model-free: no trained drafter fits this checkpoint"

    whisper.draft_model, _ = _load_whisper(Checkpoint(drafter), backend, None)
    if not whisper.tokenizer.has_same_text_tokens(whisper.draft_model.tokenizer):
        raise ModelError(f"{drafter} cannot draft for {checkpoint.name}: their vocabularies differ")
    return whisper, drafter
