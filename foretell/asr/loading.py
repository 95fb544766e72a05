"""From a checkpoint to the recognizer of its family."""

from foretell.api.options import ModelOptions
from foretell.asr.recognizer import Recognizer
from foretell.asr.whisper.model import Whisper
from foretell.asr.whisper.recognizer import WhisperRecognizer
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint


def load_recognizer(checkpoint: Checkpoint, backend: Backend, options: ModelOptions) -> Recognizer:
    """Call on the engine's thread."""
    return WhisperRecognizer(Whisper(checkpoint, backend))
