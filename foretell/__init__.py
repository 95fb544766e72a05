"""Streaming inference that drafts several tokens and verifies them in one pass.

Names are imported on first use, so that a client never pays for torch.
"""

import importlib
import os
from typing import TYPE_CHECKING

from foretell.api.control import Chunk, ControlOptions, Observation
from foretell.api.errors import (
    AuthenticationError,
    ForetellError,
    IdleError,
    InputError,
    ModelError,
    OptionError,
    OverloadedError,
    UnavailableError,
)
from foretell.api.events import (
    Done,
    Event,
    Final,
    Flush,
    Flushed,
    Partial,
    Segment,
    SpeechStarted,
    Stats,
    Transcript,
    Word,
)
from foretell.api.extras import require_server_extra
from foretell.api.modalities import MODALITIES
from foretell.api.options import AudioFormat, HotWord, ModelOptions, TranscribeOptions
from foretell.api.speak import Audio, Interrupt, Interrupted, SpeakEvent, SpeakInput, SpeakOptions, Spoken
from foretell.api.vision import (
    Answer,
    Cancel,
    Choice,
    Delta,
    DescribeOptions,
    Frame,
    Logprob,
    Message,
    Question,
    Refused,
    TokenLogprobs,
    VideoInput,
    VisionEvent,
)

__all__ = [
    "Answer",
    "AsyncClient",
    "Audio",
    "AudioFormat",
    "AuthenticationError",
    "Cancel",
    "Choice",
    "Chunk",
    "Client",
    "ControlLoop",
    "ControlOptions",
    "Controller",
    "Delta",
    "DescribeOptions",
    "Describer",
    "Done",
    "Event",
    "Final",
    "Flush",
    "Flushed",
    "ForetellError",
    "Frame",
    "HotWord",
    "IdleError",
    "InputError",
    "Interrupt",
    "Interrupted",
    "Logprob",
    "Message",
    "ModelError",
    "ModelOptions",
    "Observation",
    "OptionError",
    "OverloadedError",
    "Partial",
    "Question",
    "RawFrame",
    "Refused",
    "Segment",
    "SpeakEvent",
    "SpeakInput",
    "SpeakOptions",
    "Speaker",
    "SpeechStarted",
    "Spoken",
    "Stats",
    "Tick",
    "TokenLogprobs",
    "TranscribeOptions",
    "Transcriber",
    "Transcript",
    "UnavailableError",
    "VideoInput",
    "VisionEvent",
    "Word",
]

# ONNX Runtime reports to its maker a few seconds after it is imported, whatever
# `disable_telemetry_events` says. Only this stops it, and only if it is set before that import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_LAZY = {
    "AsyncClient": "foretell.client.client",
    "Client": "foretell.client.client",
    "ControlLoop": "foretell.client.loop",
    "Controller": "foretell.pipelines.controller",
    "Tick": "foretell.client.loop",
    "Describer": "foretell.pipelines.describer",
    "RawFrame": "foretell.media.picture",
    "Speaker": "foretell.pipelines.speaker",
    "Transcriber": "foretell.pipelines.transcriber",
}

if TYPE_CHECKING:
    from foretell.client.client import AsyncClient, Client
    from foretell.client.loop import ControlLoop, Tick
    from foretell.media.picture import RawFrame
    from foretell.pipelines.controller import Controller
    from foretell.pipelines.describer import Describer
    from foretell.pipelines.speaker import Speaker
    from foretell.pipelines.transcriber import Transcriber
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for modality in MODALITIES.values():
            if name == modality.pipeline:
                require_server_extra(f"{modality.title} without a server")
        return getattr(importlib.import_module(_LAZY[name]), name)
