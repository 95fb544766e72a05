"""The speech generation application: `foretell.v1.VoiceService` on a `Speaker`."""

from collections.abc import Iterator

import foretell
from foretell.api import wire
from foretell.api.errors import InputError
from foretell.api.speak import SpeakInput, SpeakOptions
from foretell.api.v1 import voice_pb2 as pb
from foretell.services.apps.call import Call, config_of
from foretell.services.apps.servicer import Servicer
from foretell.services.config import Application


class Service(Servicer):
    services = pb.DESCRIPTOR.services_by_name.values()

    def __init__(self, application: Application) -> None:
        self._speaker = foretell.Speaker(application.model)
        self.voices = self._speaker.voices
        super().__init__(application, self._speaker)
        self._speaker.speak([], self.defaults.apply(SpeakOptions())).close()  # checks the defaults

    def Speak(self, requests: Iterator[pb.SpeakRequest], call: Call) -> Iterator[pb.SpeakResponse]:
        options = self.defaults.apply(wire.decode(SpeakOptions, config_of(next(requests)).options))
        for event in call.relay(self._speaker.speak(map(_input, requests), options)):
            yield wire.encode_oneof(pb.SpeakResponse, event)


def _input(request: pb.SpeakRequest) -> SpeakInput:
    if not isinstance(item := wire.decode_oneof(request), SpeakInput):
        raise InputError("after its config, each message of a stream must be text, a flush or an interrupt")
    return item
