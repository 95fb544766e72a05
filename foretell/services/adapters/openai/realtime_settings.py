"""A Realtime session's settings."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from foretell.api.defaults import RequestDefaults
from foretell.api.options import AudioFormat, Encoding, TranscribeOptions
from foretell.services.adapters.errors import FieldError, Fields
from foretell.services.adapters.openai.speech import Delivery
from foretell.services.adapters.openai.transcriptions import Hints

_ENCODINGS: dict[str, Encoding] = {"audio/pcm": "s16le", "audio/pcmu": "mulaw", "audio/pcma": "alaw"}
_PADDING_MS, _THRESHOLD = 400, 0.5  # the segmenter's
_PATIENCE = {"high": 0.5, "low": 2.0}  # for an `eagerness`, the factor on `max_endpoint_seconds`
_BETA_FORMATS = {"pcm16": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}


class _Format(Fields):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None


class _Detection(Fields):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    silence_duration_ms: int = 500
    eagerness: Literal["auto", "low", "medium", "high"] = "auto"
    # These are taken as hints. The reply to an update tells the client what is in force.
    threshold: float = _THRESHOLD
    prefix_padding_ms: int = _PADDING_MS
    create_response: bool = False
    interrupt_response: bool = False


class _Transcription(Hints):
    delay: str = ""  # a hint


class _Input(Fields):
    format: _Format | None = None
    transcription: _Transcription | None = None
    turn_detection: _Detection | None = None
    noise_reduction: dict[Literal["type"], str] | None = None  # a hint


class Output(Delivery):
    format: _Format = _Format()


class _Audio(Fields):
    input: _Input = _Input()
    output: Output = Output()


class _Session(Fields):
    type: Literal["transcription", "realtime"] = "transcription"
    audio: _Audio = _Audio()
    include: tuple[()] = ()


@dataclass(frozen=True)
class Settings:
    server: RequestDefaults
    format: _Format = field(default_factory=_Format)
    hints: Hints = field(default_factory=_Transcription)
    detection: _Detection | None = field(default_factory=_Detection)
    """None leaves the end of each item to the client."""
    output: Output | None = None
    """Set in a session of the type `realtime`, which only speaks."""

    def updated(self, session: Any) -> "Settings":
        """What is left out keeps its value."""
        parsed, settings = _Session.parse(session), self
        if parsed.type == "realtime":
            if parsed.audio.given("input"):
                raise FieldError("type", "this server holds no conversation; use a transcription session")
            return replace(self, output=_merged(self.output or Output(), parsed.audio.output))
        if (given := parsed.audio.input).format is not None:
            settings = replace(settings, format=given.format)
        if given.transcription is not None:
            settings = replace(settings, hints=_merged(self.hints, given.transcription))
        if given.turn_detection is not None:
            settings = replace(
                settings, detection=_merged(self.detection or _Detection(), given.turn_detection)
            )
        elif "turn_detection" in ((session.get("audio") or {}).get("input") or {}):
            settings = replace(settings, detection=None)
        return replace(settings, output=None)

    @property
    def audio_format(self) -> AudioFormat:
        rate = self.format.rate or (24_000 if self.format.type == "audio/pcm" else 8_000)
        return AudioFormat(encoding=_ENCODINGS[self.format.type], sample_rate=rate)

    @property
    def options(self) -> TranscribeOptions:
        """OpenAI's default pause applies only if neither the client nor the server has set one."""
        options, detection = self.hints.options(speech_events=True), self.detection
        if detection and (
            detection.given("silence_duration_ms") or "endpoint_seconds" not in self.server.defaults
        ):
            options = replace(options, endpoint_seconds=min(detection.silence_duration_ms, 10**9) / 1000)
        if detection and detection.given("type"):
            options = replace(options, semantic_endpoint=detection.type == "semantic_vad")
        options = self.server.apply(options)
        if detection and (factor := _PATIENCE.get(detection.eagerness)):
            longest = min(max(factor * options.max_endpoint_seconds, options.endpoint_seconds), 10)
            options = replace(options, max_endpoint_seconds=longest)
        return options

    def describe(self, model: str) -> dict[str, Any]:
        if self.output is not None:
            output = self.output.model_dump(exclude_unset=True)
            return {"type": "realtime", "object": "realtime.session", "audio": {"output": output}}
        in_force = {
            "type": "semantic_vad" if self.options.semantic_endpoint else "server_vad",
            "silence_duration_ms": round(1000 * self.options.endpoint_seconds),
            "prefix_padding_ms": _PADDING_MS,
            "threshold": _THRESHOLD,
        }
        detection = self.detection and self.detection.model_dump() | in_force
        fields = {
            "format": {"type": self.format.type, "rate": self.audio_format.sample_rate},
            "transcription": {**self.hints.model_dump(exclude_defaults=True), "model": model},
            "turn_detection": detection,
            "noise_reduction": None,
        }
        return {
            "type": "transcription",
            "object": "realtime.transcription_session",
            "audio": {"input": fields},
        }


def from_beta(session: Any) -> Any:
    """The session of the older `transcription_session.update`, in today's shape."""
    if not isinstance(session, dict):
        return session
    fields = {name.removeprefix("input_audio_"): value for name, value in session.items()}
    if isinstance(kind := fields.get("format"), str):
        fields["format"] = {"type": _BETA_FORMATS.get(kind, kind)}
    fields.pop("modalities", None)
    return {"include": fields.pop("include", None), "audio": {"input": fields}}


def _merged(old: Fields, new: Fields) -> Any:
    return old.model_copy(update=new.given(*new.model_fields_set))
