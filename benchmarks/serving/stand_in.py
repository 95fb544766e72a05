"""A speech application with no model, so that a load measures the front door."""

from collections.abc import Iterator
from types import SimpleNamespace

from foretell.api.v1 import speech_pb2 as pb
from foretell.decoding.gauge import Gauge
from foretell.services.apps.call import Call
from foretell.services.apps.servicer import Servicer
from foretell.services.config import Application

MESSAGES_A_REPLY = 3


class Service(Servicer):
    services = pb.DESCRIPTOR.services_by_name.values()

    def __init__(self, application: Application) -> None:
        fields = dict.fromkeys(("model", "precision", "device", "backend", "threads"), "none")
        info = SimpleNamespace(**fields, drafter="", helpers=())
        super().__init__(application, SimpleNamespace(info=info, _engine=SimpleNamespace(gauge=Gauge())))

    def kv_rows(self) -> int:
        return 0

    def StreamTranscribe(
        self, requests: Iterator[object], call: Call
    ) -> Iterator[pb.StreamTranscribeResponse]:
        """A partial for every third message of audio. Its `end` is that message's number."""
        next(requests)
        call.open()
        for number, _ in enumerate(requests, 1):
            if number % MESSAGES_A_REPLY == 0:
                yield pb.StreamTranscribeResponse(partial={"settled": "word " * 20, "end": number})
