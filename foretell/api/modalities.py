"""The registry of modalities. The pipelines, the commands, the configuration and the launcher read it."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from foretell.api.control import ControlOptions
from foretell.api.errors import OptionError
from foretell.api.options import TranscribeOptions
from foretell.api.schema import Options, RequestOptions
from foretell.api.speak import SpeakOptions
from foretell.api.vision import DescribeOptions


class Urgency(IntEnum):
    """The order in which work on one machine gets its cores."""

    ROBOT, LIVE_SPEECH, OTHER = range(3)

    def niceness(self, served: Iterable[str]) -> int:
        """0 for the most urgent of these applications. Each class weighs about a ninth of the one above."""
        first = min((MODALITIES[name].urgency for name in served if name in MODALITIES), default=self)
        return (0, 10, 19)[max(self - first, 0)]


@dataclass(frozen=True, kw_only=True)
class Modality:
    """Classes and modules are given by name, so that reading an entry imports neither torch nor Ray."""

    name: str
    """Its application in `foretell serve`, and its table in the configuration file."""
    title: str
    request_options: type[RequestOptions]
    pipeline: str
    """The class in `foretell` that runs it in this process."""
    application: str
    """The module that serves it, whose class `Service` implements its gRPC methods."""
    max_calls: int = 16
    """Calls that one replica takes at a time, by default."""
    urgency: Urgency = Urgency.OTHER
    default_model: str
    models: str
    """What `--model` takes, for the help."""
    drafters: str = ""
    """What `--draft` can load, for the help."""

    @property
    def drafts(self) -> tuple[str, ...]:
        """The drafts that a request may choose."""
        return self.request_options.declared()["draft"].choices

    def check(self, options: Options) -> None:
        """Refuse an option that is set and belongs to other modalities."""
        for name, option in options.declared().items():
            if not option.applies_to(self.name) and getattr(options, name) != option.default:
                raise OptionError(
                    f"{name} applies only to {', '.join(option.modalities)}, not to {self.title}"
                )


def public_name(model: str) -> str:
    """A model's name as clients see it, which does not show where its folder is."""
    path = Path(model)
    return path.name if path.is_absolute() else model


ASR = Modality(
    name="asr",
    title="speech recognition",
    request_options=TranscribeOptions,
    pipeline="Transcriber",
    urgency=Urgency.LIVE_SPEECH,
    application="foretell.services.apps.asr",
    max_calls=32,
    default_model="openai/whisper-base",
    models="A Whisper, a Parakeet or a wav2vec2, by hub name or folder. Naming one runs it alone;"
    " otherwise Parakeet writes the finals.",
    drafters="a file from `foretell train hybrid`, or a smaller Whisper such as `openai/whisper-tiny`",
)
VLM = Modality(
    name="vlm",
    title="the vision-language model",
    request_options=DescribeOptions,
    pipeline="Describer",
    application="foretell.services.apps.vlm",
    default_model="HuggingFaceTB/SmolVLM-500M-Instruct",
    models="A SmolVLM, by hub name or folder.",
    drafters="a file from `foretell train eagle`",
)
VLA = Modality(
    name="vla",
    title="the robot policy",
    request_options=ControlOptions,
    pipeline="Controller",
    urgency=Urgency.ROBOT,
    application="foretell.services.apps.vla",
    default_model="metaworld",
    models="`metaworld`; `metaworld-distilled`, for `--early-exit 2`; `metaworld-vlm`, for any wording;"
    " a file from `foretell train`; or an OpenVLA or a VLA-0-Smol, by hub name or folder.",
)
TTS = Modality(
    name="tts",
    title="speech generation",
    request_options=SpeakOptions,
    pipeline="Speaker",
    urgency=Urgency.LIVE_SPEECH,
    application="foretell.services.apps.tts",
    default_model="en_US-ljspeech-medium",
    models="A Piper voice, by name or `.onnx` file; a Llasa or NeuTTS, by hub name or folder;"
    " or `reports`, a demonstration.",
    drafters="a file from `foretell train speech-drafter`",
)

MODALITIES = {modality.name: modality for modality in (ASR, VLM, VLA, TTS)}
