"""A Realtime session's settings."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from foretell.api.defaults import RequestDefaults
from foretell.api.options import AudioFormat, Encoding, TranscribeOptions
from foretell.services.adapters.errors import FieldError, Fields
from foretell.services.adapters.openai.transcriptions import Hints

_ENCODINGS: dict[str, Encoding] = {"audio/pcm": "s16le", "audio/pcmu": "mulaw", "audio/pcma": "alaw"}
_PADDING_MS, _THRESHOLD = 400, 0.5  # the segmenter's


class _Format(Fields):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None


class _Detection(Fields):
    type: Literal["server_vad"] = "server_vad"
    silence_duration_ms: int = 500
    threshold: float = _THRESHOLD
    prefix_padding_ms: int = _PADDING_MS
    """Clients always send one. The reply to an update tells them what is in force."""
    create_response: bool = False
    interrupt_response: bool = False


class _Input(Fields):
    format: _Format | None = None
    transcription: Hints | None = None
    turn_detection: _Detection | None = None


class _Audio(Fields):
    input: _Input = _Input()


class _Session(Fields):
    type: Literal["transcription"] = "transcription"
    audio: _Audio = _Audio()
    include: tuple[()] = ()


@dataclass(frozen=True)
class Settings:
    server: RequestDefaults
    format: _Format = field(default_factory=_Format)
    hints: Hints = field(default_factory=Hints)
    detection: _Detection | None = field(default_factory=_Detection)
    """None leaves the end of each item to the client."""

    def updated(self, session: Any) -> "Settings":
        """What is left out keeps its value."""
        given, settings = _Session.parse(session).audio.input, self
        if given.format is not None:
            settings = replace(settings, format=given.format)
        if given.transcription is not None:
            settings = replace(settings, hints=_merged(self.hints, given.transcription))
        if given.turn_detection is not None:
            if given.turn_detection.threshold != _THRESHOLD:
                raise FieldError("turn_detection.threshold", f"this server supports only {_THRESHOLD}")
            settings = replace(
                settings, detection=_merged(self.detection or _Detection(), given.turn_detection)
            )
        elif "turn_detection" in ((session.get("audio") or {}).get("input") or {}):
            settings = replace(settings, detection=None)
        return settings

    @property
    def audio_format(self) -> AudioFormat:
        rate = self.format.rate or (24_000 if self.format.type == "audio/pcm" else 8_000)
        return AudioFormat(encoding=_ENCODINGS[self.format.type], sample_rate=rate)

    @property
    def options(self) -> TranscribeOptions:
        """OpenAI's default pause applies only if neither the client nor the server has set one."""
        options, detection = self.hints.options(), self.detection
        if detection and (
            detection.given("silence_duration_ms") or "endpoint_seconds" not in self.server.defaults
        ):
            options = replace(options, endpoint_seconds=min(detection.silence_duration_ms, 10**9) / 1000)
        return self.server.apply(options)

    def describe(self, model: str) -> dict[str, Any]:
        pause = round(1000 * self.options.endpoint_seconds)
        in_force = {"prefix_padding_ms": _PADDING_MS, "silence_duration_ms": pause}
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


def _merged(old: Fields, new: Fields) -> Any:
    return old.model_copy(update=new.model_dump(exclude_unset=True))
