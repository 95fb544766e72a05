"""A second application for the tests: with only one, Serve ignores routing altogether."""

import os
import time

from google.protobuf import wrappers_pb2 as pb

from foretell.decoding.gauge import Gauge
from foretell.services.apps.ingress import Ingress
from foretell.services.runtime import replica
from foretell.services.tunnel import About, Route

MAX_CALLS = 8
ROUTES = (
    Route(service="test.Echo", stubs=pb.__name__, patient={"Repeat": pb.BytesValue.VALUE_FIELD_NUMBER}),
)


class Echo(Ingress):
    def __init__(self, application):
        names = ("Repeat", "Pour", "Work", "Fail", "Die")
        handlers = {f"/test.Echo/{name}": getattr(self, name.lower()) for name in names}
        super().__init__(application, handlers, lambda: About("echo", "none"), Gauge())
        self.poured = 0

    def repeat(self, call):
        call.open()
        for request in call.requests(pb.BytesValue):
            call.send(request)

    def pour(self, call):
        """Replies without end. With no request, it says how much has been poured."""
        for _ in call.requests(pb.BytesValue):
            while True:
                call.send(pb.BytesValue(value=bytes(1 << 18)))
                self.poured += 1 << 18
        call.send(pb.BytesValue(value=str(self.poured).encode()))

    def work(self, call):
        """Each request is one step of so many seconds. The reply names the process."""
        call.open()
        for request in call.requests(pb.BytesValue):
            if seconds := float(request.value):
                with self._gauge:
                    time.sleep(seconds)
            call.send(pb.BytesValue(value=str(os.getpid()).encode()))

    def fail(self, call):
        raise KeyError(*(request.value for request in call.requests(pb.BytesValue)))

    def die(self, call):
        os._exit(1)


def build(application):
    return replica.bind(Echo, application, MAX_CALLS)
