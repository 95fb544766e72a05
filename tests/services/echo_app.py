"""A second application for the tests: with only one, Serve ignores routing altogether."""

import os

from google.protobuf import wrappers_pb2 as pb
from ray import serve

from foretell.services.ingress import Ingress, deployment_options
from foretell.services.tunnel import About, Route

MAX_CALLS = 8
ROUTES = (
    Route(service="test.Echo", stubs=pb.__name__, patient={"Repeat": pb.BytesValue.VALUE_FIELD_NUMBER}),
)


class Echo(Ingress):
    def __init__(self):
        handlers = {
            "/test.Echo/Repeat": self.repeat,
            "/test.Echo/Fail": self.fail,
            "/test.Echo/Die": self.die,
        }
        super().__init__(handlers, MAX_CALLS, About("echo", "none"))

    def repeat(self, call):
        call.open()
        for request in call.requests(pb.BytesValue):
            call.send(request)

    def fail(self, call):
        raise KeyError("a secret of the server")

    def die(self, call):
        os._exit(1)


def build(options):
    return serve.deployment(ray_actor_options={"num_cpus": 1}, **deployment_options(MAX_CALLS))(Echo).bind()
