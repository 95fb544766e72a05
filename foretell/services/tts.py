"""The speech generation application: `foretell.v1.VoiceService` on a `Speaker`."""

from ray import serve

import foretell
from foretell.api.options import ModelOptions
from foretell.api.v1 import voice_pb2 as pb
from foretell.api.wire import voice as wire
from foretell.services import replica
from foretell.services.ingress import Call, Ingress
from foretell.services.tunnel import Route

MAX_CALLS = 16
"""Calls that one replica takes at a time."""

ROUTES = (Route(service=wire.SERVICE, stubs=pb.__name__),)  # Any piece of text may end a sentence.


class SpeechGeneration(Ingress):
    def __init__(self, options: ModelOptions) -> None:
        self._speaker = replica.load("tts", lambda: foretell.Speaker(options))
        about = replica.about("tts", self._speaker.info)
        super().__init__({f"/{wire.SERVICE}/Speak": self._speak}, MAX_CALLS, about)

    def _speak(self, call: Call) -> None:
        first, requests = call.configured(pb.SpeakRequest)
        options = wire.decode_options(first.config.options)
        call.relay(self._speaker.speak(map(wire.decode_input, requests), options), wire.encode_event)


def build(options: ModelOptions) -> serve.Application:
    return replica.bind(SpeechGeneration, options, MAX_CALLS)
