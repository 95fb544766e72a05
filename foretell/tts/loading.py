"""From a model's name to the model and its codec."""

from pathlib import Path

from foretell.api.errors import ModelError
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.tts.codecs.codec import Codec
from foretell.tts.codecs.mimi import Mimi
from foretell.tts.codecs.windowed import Windowed
from foretell.tts.families import read_layout
from foretell.tts.layout import Layout
from foretell.tts.model import SpeechModel
from foretell.tts.voice.loading import read_voice
from foretell.tts.voice.shape import SHIPPED

DEFAULT_MODEL = "reports"


def load_model(name: str, backend: Backend) -> SpeechModel:
    path = SHIPPED.get(name) or Path(name).expanduser()
    if path.is_file() or path.suffix == ".safetensors":
        return SpeechModel(*read_voice(name, path), backend)
    checkpoint = Checkpoint(name)
    return SpeechModel(checkpoint, read_layout(checkpoint), backend)


def load_codec(layout: Layout, backend: Backend) -> Codec:
    checkpoint = Checkpoint(layout.codec, vocabulary=False)
    codec: Codec
    if (kind := checkpoint.config.get("model_type")) == "mimi":
        codec = Mimi(checkpoint, layout.slots, backend)
    elif kind in ("xcodec2", "neucodec"):
        codec = Windowed(checkpoint, backend)
    else:
        raise ModelError(f"the codec {layout.codec} is of type {kind!r}, and not mimi, xcodec2 or neucodec")
    if codec.size != layout.size:
        raise ModelError(f"the model has {layout.size} codes, and the codec {layout.codec} has {codec.size}")
    return codec
