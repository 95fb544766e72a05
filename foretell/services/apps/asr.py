"""The speech recognition application: `foretell.v1.SpeechService` and Riva's service, on a `Transcriber`."""

from collections.abc import Iterator

from ray import serve

import foretell
from foretell.api import wire
from foretell.api.errors import InputError
from foretell.api.events import Final, Flush, Progress
from foretell.api.options import AudioFormat, TranscribeOptions
from foretell.api.v1 import speech_pb2 as pb
from foretell.api.wire import SampleCounter
from foretell.services.adapters import riva
from foretell.services.apps.call import Call
from foretell.services.apps.ingress import Ingress
from foretell.services.apps.recognition import Recognition
from foretell.services.config import Application
from foretell.services.runtime import replica
from foretell.services.tunnel import Route

ROUTES = (
    Route(
        service=wire.SPEECH_SERVICE,
        stubs=pb.__name__,
        patient={"StreamTranscribe": pb.StreamTranscribeRequest.AUDIO_FIELD_NUMBER},
    ),
    riva.ROUTE,
)


class SpeechRecognition(Ingress):
    """The model lives in the ingress deployment: a second one would add an actor call to each message."""

    def __init__(self, application: Application) -> None:
        transcriber = replica.load(application, lambda: foretell.Transcriber(application.model))
        describe, gauge = replica.facts(application, transcriber)
        self._recognition = Recognition(transcriber, describe().model, application)
        handlers = {
            f"/{wire.SPEECH_SERVICE}/StreamTranscribe": self._stream_transcribe,
            f"/{wire.SPEECH_SERVICE}/Transcribe": self._transcribe,
            **riva.Riva(self._recognition).handlers,
        }
        super().__init__(application, handlers, describe, gauge)

    def _stream_transcribe(self, call: Call) -> None:
        first, requests = call.configured(pb.StreamTranscribeRequest)
        config = first.config
        audio_format = wire.decode(AudioFormat, config.format)
        self._recognition.stream(
            call,
            _chunks(requests, SampleCounter(audio_format, config.start_sample)),
            audio_format,
            wire.decode(TranscribeOptions, config.options),
            lambda event: None if isinstance(event, Progress) and not config.progress else _response(event),
            live=wire.decode_enum(config, "mode", "live") == "live",
            start_sample=config.start_sample,
            earlier=[wire.decode(Final, final) for final in config.earlier],
        )

    def _transcribe(self, call: Call) -> None:
        request = call.request(pb.TranscribeRequest)
        audio_format = wire.decode(AudioFormat, request.format)
        options = wire.decode(TranscribeOptions, request.options)
        whole = self._recognition.transcribe(call, request.audio, audio_format, options)
        call.send(wire.encode(pb.TranscribeResponse, whole), whole)

    def _occupancy(self) -> float:
        return max(super()._occupancy(), self._recognition.occupancy)


def _response(event: object) -> pb.StreamTranscribeResponse:
    return wire.encode_oneof(pb.StreamTranscribeResponse, event)


def _chunks(
    requests: Iterator[pb.StreamTranscribeRequest], counter: SampleCounter
) -> Iterator[bytes | Flush]:
    for request in requests:
        match request.WhichOneof("request"):
            case "audio":
                if request.audio.HasField("start_sample"):
                    counter.check(request.audio.start_sample)
                data = request.audio.data
                counter.advance(len(data))
                yield data
            case "flush":
                yield Flush()
            case _:
                raise InputError("after its config, each message of a stream must be audio or a flush")


def build(application: Application) -> serve.Application:
    return replica.bind(SpeechRecognition, application)
