"""NVIDIA Riva's speech recognition service, translated onto a `Transcriber`."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from riva.client.proto import riva_asr_pb2 as pb
from riva.client.proto.riva_audio_pb2 import AudioEncoding

from foretell.api.errors import InputError, OptionError
from foretell.api.events import Final, Flush, Partial, Segment, Word, join_segments
from foretell.api.options import MAX_HOT_WORD_WEIGHT, AudioFormat, Encoding, HotWord, TranscribeOptions
from foretell.services.apps.call import Call, config_of
from foretell.services.apps.recognition import Recognition

_RAW: dict[int, Encoding] = {
    AudioEncoding.LINEAR_PCM: "s16le",
    AudioEncoding.MULAW: "mulaw",
    AudioEncoding.ALAW: "alaw",
}
_WAV = b"RIFF"
_TUNED_BOOST = 10.0  # Riva's clients send from 4 to 100, so the weight grows with the square root
_CUSTOM = ("prompt", "task")


class Riva(Recognition):
    services: ClassVar[Iterable[Any]] = pb.DESCRIPTOR.services_by_name.values()

    def is_live(self, first: Any) -> bool:
        return isinstance(first, pb.StreamingRecognizeRequest)

    def StreamingRecognize(self, requests: Iterator[Any], call: Call) -> Iterator[Any]:
        streaming = config_of(first := next(requests), "streaming_config")
        config, interims = streaming.config, streaming.interim_results
        options, chunks, start = _options(config), _chunks(requests), b""
        call.open()  # The format depends on the first audio, which comes only to an open call.
        while len(start) < len(_WAV) and (chunk := next(chunks, None)) is not None:
            start += chunk if isinstance(chunk, bytes) else b""
        for event in self.stream(call, itertools.chain([start], chunks), _format(config, start), options):
            fields: dict[str, Any]
            if isinstance(event, Partial) and interims:
                text = event.settled + event.tentative
                stability = max(len(event.settled) / max(len(text), 1), 0.01)  # 0 would mean unknown
                fields = {"alternatives": [{"transcript": text}], "stability": stability}
            elif isinstance(event, Final) and (event.text or interims):
                fields = {"alternatives": [_alternative(event.segments, event.words)], "is_final": True}
            else:
                continue
            result = {**fields, "channel_tag": event.channel + 1, "audio_processed": event.end}
            yield pb.StreamingRecognizeResponse(results=[result], id=first.id)

    def Recognize(self, request: Any, call: Call) -> Any:
        audio, config = request.audio, request.config
        whole = self.transcribe(call, audio, _format(config, audio), _options(config))
        response = pb.RecognizeResponse(id=request.id)
        for channel in sorted({0, *(segment.channel for segment in whole.segments)}):
            alternative = _alternative(
                [segment for segment in whole.segments if segment.channel == channel],
                [word for word in whole.words if word.channel == channel],
            )
            response.results.add(
                alternatives=[alternative], channel_tag=channel + 1, audio_processed=whole.duration
            )
        return response

    def GetRivaSpeechRecognitionConfig(self, request: Any, call: Call) -> Any:
        response = pb.RivaSpeechRecognitionConfigResponse()
        for kind in ("online", "offline"):
            parameters = {"type": kind, "language_code": "multi", "sample_rate": "16000"}
            response.model_config.add(model_name=self.model, parameters=parameters)
        return response


def _options(config: Any) -> TranscribeOptions:
    endpointing, custom = config.endpointing_config, dict(config.custom_configuration)
    tuning = ("start_history", "start_threshold", "stop_threshold")
    unsupported = {
        "profanity_filter": config.profanity_filter,
        "enable_speaker_diarization": config.diarization_config.enable_speaker_diarization,
        "a negative boost": any(context.boost < 0 for context in config.speech_contexts),
        **{f"endpointing_config.{name}": getattr(endpointing, name) > 0 for name in tuning},
        **{f"custom_configuration[{name!r}]": name not in _CUSTOM for name in custom},
    }
    if asked := [name for name, value in unsupported.items() if value]:
        raise OptionError(f"this server does not support {', '.join(asked)}")
    if endpointing.stop_history > 0:
        custom["endpoint_seconds"] = endpointing.stop_history / 1000
    asked_for = dict(  # noqa: C408
        languages=tuple(code for code in config.language_code.split(",") if code not in ("", "multi")),
        words=config.enable_word_time_offsets,
        split_channels=config.enable_separate_recognition_per_channel,
        hot_words=tuple(
            HotWord(phrase, min((context.boost / _TUNED_BOOST) ** 0.5 or 1.0, MAX_HOT_WORD_WEIGHT))
            for context in config.speech_contexts
            for phrase in context.phrases
        ),
    )
    # Riva cannot tell false or empty from unset, so those take the server's default. "multi" is any language.
    explicit = ("languages",) if config.language_code else ()
    return TranscribeOptions(**{k: v for k, v in asked_for.items() if v}, **custom, explicit=explicit)


def _format(config: Any, start: bytes) -> AudioFormat:
    """Riva's clients send a WAV file's header along with its samples, and call that LINEAR_PCM."""
    if config.encoding not in AudioEncoding.values():
        raise OptionError(f"there is no encoding number {config.encoding}")
    if config.encoding not in _RAW or start.startswith(_WAV):
        return AudioFormat()
    if not config.sample_rate_hertz:
        raise OptionError("raw samples need sample_rate_hertz")
    rate, channels = config.sample_rate_hertz, config.audio_channel_count or 1
    return AudioFormat(encoding=_RAW[config.encoding], sample_rate=rate, channels=channels)


def _chunks(requests: Iterator[Any]) -> Iterator[bytes | Flush]:
    for request in requests:
        if request.HasField("streaming_config"):
            raise InputError("only the first message of a stream may hold streaming_config")
        if unknown := set(request.runtime_config) - {"force_eou"}:
            raise OptionError(f"this server does not support runtime_config[{min(unknown)!r}]")
        if audio := request.audio_content:
            yield audio
        if request.runtime_config.get("force_eou", "false").lower() not in ("false", "0"):
            yield Flush()


def _alternative(segments: Iterable[Segment], words: Iterable[Word]) -> dict[str, Any]:
    segments = list(segments)
    return {
        "transcript": join_segments(segments),
        "confidence": sum(segment.confidence for segment in segments) / max(len(segments), 1),
        "language_code": [*dict.fromkeys(segment.language for segment in segments)],
        "words": [
            {
                "word": word.word,
                "start_time": _milliseconds(word.start),
                "end_time": _milliseconds(word.end),
                "confidence": word.confidence,
            }
            for word in words
        ],
    }


def _milliseconds(seconds: float) -> int:
    return min(round(seconds * 1000), 2**31 - 1)  # the field fills after 24 days
