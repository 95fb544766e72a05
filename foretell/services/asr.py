"""The speech recognition application: `foretell.v1.SpeechService` on a `Transcriber`."""

import logging
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ray import serve

from foretell.api import wire
from foretell.api.errors import InputError
from foretell.api.events import Flush, Transcript
from foretell.api.offsets import SampleCounter
from foretell.api.options import ModelOptions
from foretell.api.timing import charged
from foretell.api.v1 import speech_pb2 as pb
from foretell.media.source import open_audio
from foretell.services import notices
from foretell.services.ingress import Call, Ingress, deployment_options
from foretell.services.tunnel import Route

if TYPE_CHECKING:
    from foretell.pipelines.transcriber import Transcriber

logger = logging.getLogger(__name__)

MAX_STREAMS = 32
"""Calls that one replica takes at a time."""

_SERVICE = pb.DESCRIPTOR.services_by_name["SpeechService"].full_name

ROUTES = (
    Route(
        service=_SERVICE,
        stubs=pb.__name__,
        patient={"StreamTranscribe": pb.StreamTranscribeRequest.AUDIO_FIELD_NUMBER},
    ),
)


class SpeechRecognition(Ingress):
    """The model lives in the ingress deployment: a second one would add an actor call to each message."""

    def __init__(self, options: ModelOptions) -> None:
        handlers = {
            f"/{_SERVICE}/StreamTranscribe": self._stream_transcribe,
            f"/{_SERVICE}/Transcribe": self._transcribe,
        }
        super().__init__(handlers, MAX_STREAMS)
        with notices.fatal_errors():
            self._transcriber = self._load(options)

    def _load(self, options: ModelOptions) -> "Transcriber":
        # Imported here so that only the replica loads torch.
        from foretell.pipelines.transcriber import Transcriber

        transcriber = Transcriber(options)
        logger.info("asr: %s", notices.describe(transcriber.info))
        return transcriber

    def _stream_transcribe(self, call: Call) -> None:
        requests = call.requests(pb.StreamTranscribeRequest)
        first = next(requests, None)
        if first is None or not first.HasField("config"):
            raise InputError("the first message of a stream must be its config")
        config = first.config
        audio_format = wire.decode_format(config.format)
        with self._transcriber.stream(
            _chunks(requests, SampleCounter(audio_format, config.start_sample)),
            audio_format,
            wire.decode_options(config.options),
            live=wire.decode_live(config),
            start_sample=config.start_sample,
        ) as events:
            call.on_close(events.close)
            call.open()
            for event in events:
                call.send(wire.encode_event(event))

    def _transcribe(self, call: Call) -> None:
        request = next(call.requests(pb.TranscribeRequest), None)
        if request is None:
            raise InputError("the call has no request")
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
    # Ray would limit OpenMP to the one CPU that the replica reserves.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    environment = {"OMP_NUM_THREADS": str(options.threads or cores)}
    deployment = serve.deployment(
        ray_actor_options={"num_cpus": 1, "runtime_env": {"env_vars": environment}},
        **deployment_options(MAX_STREAMS),
    )(SpeechRecognition)
    return deployment.bind(options)
