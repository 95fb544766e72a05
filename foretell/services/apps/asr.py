"""The speech recognition application: `foretell.v1.SpeechService` and Riva's service, on a `Transcriber`."""

from collections.abc import Iterator
from typing import Any

from foretell.api import wire
from foretell.api.errors import InputError
from foretell.api.events import Final, Flush, Progress
from foretell.api.options import AudioFormat, TranscribeOptions
from foretell.api.v1 import speech_pb2 as pb
from foretell.services.adapters.riva import Riva
from foretell.services.apps.call import Call, config_of

_Requests = Iterator[pb.StreamTranscribeRequest]


class Service(Riva):
    services = (*pb.DESCRIPTOR.services_by_name.values(), *Riva.services)

    def is_live(self, first: Any) -> bool:
        if isinstance(first, pb.StreamTranscribeRequest):
            return bool(wire.decode_enum(first.config, "mode", "live") == "live")
        return super().is_live(first)

    def StreamTranscribe(self, requests: _Requests, call: Call) -> Iterator[pb.StreamTranscribeResponse]:
        config = config_of(next(requests))
        audio_format = wire.decode(AudioFormat, config.format)
        for event in self.stream(
            call,
            _chunks(requests, audio_format.frame_bytes, config.start_sample),
            audio_format,
            wire.decode(TranscribeOptions, config.options),
            start_sample=config.start_sample,
            earlier=[wire.decode(Final, final) for final in config.earlier],
        ):
            if config.progress or not isinstance(event, Progress):
                yield wire.encode_oneof(pb.StreamTranscribeResponse, event)

    def Transcribe(self, request: pb.TranscribeRequest, call: Call) -> pb.TranscribeResponse:
        audio_format = wire.decode(AudioFormat, request.format)
        options = wire.decode(TranscribeOptions, request.options)
        return wire.encode(pb.TranscribeResponse, self.transcribe(call, request.audio, audio_format, options))


def _chunks(requests: _Requests, frame_bytes: int, start_sample: int) -> Iterator[bytes | Flush]:
    """A chunk that says where it starts must start where the last one ended."""
    offset = start_sample * frame_bytes
    for request in requests:
        if request.HasField("flush"):
            yield Flush()
            continue
        if not request.HasField("audio"):
            raise InputError("after its config, each message of a stream must be audio or a flush")
        if request.audio.HasField("start_sample"):
            if not frame_bytes:
                raise InputError("a chunk's start_sample needs a raw encoding, not a container")
            if (claimed := request.audio.start_sample) != (expected := offset // frame_bytes):
                fault = "a gap" if claimed > expected else "an overlap"
                raise InputError(f"the audio has {fault}: a chunk starts at sample {claimed}, not {expected}")
        offset += len(data := request.audio.data)
        yield data
