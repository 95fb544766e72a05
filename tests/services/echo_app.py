"""An application with no model, for the tests of everything between a client and a pipeline."""

import os
import time
from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf import wrappers_pb2 as pb

from foretell.decoding.gauge import Gauge
from foretell.services.apps.servicer import Servicer

_BYTES = {"input_type": ".google.protobuf.BytesValue", "output_type": ".google.protobuf.BytesValue"}
_METHODS = [
    {"name": name, "client_streaming": name != "Once", "server_streaming": name != "Once", **_BYTES}
    for name in ("Repeat", "Once", "Pour", "Work", "Fail", "Die")
]
_FILE = descriptor_pb2.FileDescriptorProto(
    name="echo.proto",
    package="test",
    dependency=[pb.DESCRIPTOR.name],
    service=[{"name": "Echo", "method": _METHODS}],
)


class Service(Servicer):
    services = (
        descriptor_pool.Default().AddSerializedFile(_FILE.SerializeToString()).services_by_name.values()
    )

    def __init__(self, application):
        fields = dict.fromkeys(("model", "precision", "device", "backend", "threads"), "none")
        info = SimpleNamespace(**fields, drafter="", helpers=())
        super().__init__(application, SimpleNamespace(info=info, _engine=SimpleNamespace(gauge=Gauge())))
        self.poured = self.served = 0

    def kv_rows(self):
        return 0

    def Repeat(self, requests, call):
        self.served += 1
        yield from requests

    def Once(self, request, call):
        self.served += 1
        return request

    def Pour(self, requests, call):
        while True:
            yield pb.BytesValue(value=bytes(1 << 18))
            self.poured += 1 << 18

    def Work(self, requests, call):
        """Each request is one step of so many seconds. The reply names the process."""
        for request in requests:
            if seconds := float(request.value):
                with self.gauge:
                    time.sleep(seconds)
            yield pb.BytesValue(value=str(os.getpid()).encode())

    def Fail(self, requests, call):
        raise KeyError(next(requests).value)

    def Die(self, requests, call):
        os._exit(1)
