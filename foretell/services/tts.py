"""The speech generation application: `foretell.v1.VoiceService` on a `Speaker`."""

from ray import serve

import foretell
from foretell.api.v1 import voice_pb2 as pb
from foretell.api.wire import voice as wire
from foretell.services import replica
from foretell.services.call import Call
from foretell.services.config import Application
from foretell.services.ingress import Ingress
from foretell.services.tunnel import Route

MAX_CALLS = 16
"""Calls that one replica takes at a time, by default."""

ROUTES = (Route(service=wire.SERVICE, stubs=pb.__name__),)  # Any piece of text may end a sentence.


class SpeechGeneration(Ingress):
    def __init__(self, application: Application) -> None:
        self._speaker = replica.load(application, lambda: foretell.Speaker(application.model))
        handlers = {f"/{wire.SERVICE}/Speak": self._speak}
        super().__init__(application, handlers, *replica.facts(application, self._speaker))

    def _speak(self, call: Call) -> None:
        first, requests = call.configured(pb.SpeakRequest)
        options = wire.decode_options(first.config.options)
        call.relay(self._speaker.speak(map(wire.decode_input, requests), options), wire.encode_event)


def build(application: Application) -> serve.Application:
    return replica.bind(SpeechGeneration, application, MAX_CALLS)
