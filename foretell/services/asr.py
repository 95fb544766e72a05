"""The speech recognition application: `foretell.v1.SpeechService` on a `Transcriber`."""

import time
from collections.abc import Iterator

from ray import serve

import foretell
from foretell.api.errors import InputError
from foretell.api.events import Flush, Transcript
from foretell.api.offsets import SampleCounter
from foretell.api.options import ModelOptions
from foretell.api.timing import charged
from foretell.api.v1 import speech_pb2 as pb
from foretell.api.wire import speech as wire
from foretell.media.source import open_audio
from foretell.services import replica
from foretell.services.ingress import Call, Ingress
from foretell.services.tunnel import Route

MAX_STREAMS = 32
"""Calls that one replica takes at a time."""

ROUTES = (
    Route(
        service=wire.SERVICE,
        stubs=pb.__name__,
        patient={"StreamTranscribe": pb.StreamTranscribeRequest.AUDIO_FIELD_NUMBER},
    ),
)


class SpeechRecognition(Ingress):
    """The model lives in the ingress deployment: a second one would add an actor call to each message."""

    def __init__(self, options: ModelOptions) -> None:
        handlers = {
            f"/{wire.SERVICE}/StreamTranscribe": self._stream_transcribe,
            f"/{wire.SERVICE}/Transcribe": self._transcribe,
        }
        super().__init__(handlers, MAX_STREAMS)
        self._transcriber = replica.load("asr", lambda: foretell.Transcriber(options))

    def _stream_transcribe(self, call: Call) -> None:
        first, requests = call.configured(pb.StreamTranscribeRequest)
        config = first.config
        audio_format = wire.decode_format(config.format)
        events = self._transcriber.stream(
            _chunks(requests, SampleCounter(audio_format, config.start_sample)),
            audio_format,
            wire.decode_options(config.options),
            live=wire.decode_live(config),
            start_sample=config.start_sample,
        )
        call.relay(events, wire.encode_event)

    def _transcribe(self, call: Call) -> None:
        request = call.request(pb.TranscribeRequest)
        options = wire.decode_options(request.options)
        audio_format = wire.decode_format(request.format)
        # Not `Transcriber.transcribe`, which could not be stopped when the client goes away.
        began = time.perf_counter()
        with open_audio(request.audio, audio_format, split_channels=options.split_channels) as audio:
            opening = time.perf_counter() - began
            with self._transcriber.stream(audio.chunks, audio.format, options, live=False) as events:
                call.on_close(events.close)
                call.send(wire.encode_transcript(charged(Transcript.from_events(events), opening)))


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


def build(options: ModelOptions) -> serve.Application:
    return replica.bind(SpeechRecognition, options, MAX_STREAMS)
