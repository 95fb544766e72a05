"""The speech generation application: `foretell.v1.VoiceService` on a `Speaker`."""

from ray import serve

import foretell
from foretell.api import wire
from foretell.api.errors import InputError
from foretell.api.speak import SpeakInput, SpeakOptions
from foretell.api.v1 import voice_pb2 as pb
from foretell.services.apps.call import Call
from foretell.services.apps.ingress import Ingress
from foretell.services.config import Application
from foretell.services.runtime import replica
from foretell.services.tunnel import Route

ROUTES = (Route(service=wire.VOICE_SERVICE, stubs=pb.__name__),)  # Any piece of text may end a sentence.


class SpeechGeneration(Ingress):
    def __init__(self, application: Application) -> None:
        self._speaker = replica.load(application, lambda: foretell.Speaker(application.model))
        handlers = {f"/{wire.VOICE_SERVICE}/Speak": self._speak}
        super().__init__(application, handlers, *replica.facts(application, self._speaker))

    def _speak(self, call: Call) -> None:
        first, requests = call.configured(pb.SpeakRequest)
        options = wire.decode(SpeakOptions, first.config.options)
        events = self._speaker.speak(map(_input, requests), options)
        call.relay(events, lambda event: wire.encode_oneof(pb.SpeakResponse, event))


def _input(request: pb.SpeakRequest) -> SpeakInput:
    if not isinstance(item := wire.decode_oneof(request), SpeakInput):
        raise InputError("after its config, each message of a stream must be text, a flush or an interrupt")
    return item


def build(application: Application) -> serve.Application:
    return replica.bind(SpeechGeneration, application)
