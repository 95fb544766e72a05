"""The robot application: `foretell.v1.ControlService` on a `Controller`."""

from collections.abc import Iterator

from ray import serve

import foretell
from foretell.api import wire
from foretell.api.control import Chunk, ControlOptions, Observation
from foretell.api.errors import InputError, OptionError
from foretell.api.v1 import control_pb2 as pb
from foretell.media.wire import decode_observation
from foretell.services.apps.call import Call
from foretell.services.apps.ingress import Ingress
from foretell.services.config import Application
from foretell.services.runtime import replica
from foretell.services.tunnel import Route

ROUTES = (Route(service=wire.CONTROL_SERVICE, stubs=pb.__name__),)  # No observation waits to be batched.


class Control(Ingress):
    def __init__(self, application: Application) -> None:
        handlers = {
            f"/{wire.CONTROL_SERVICE}/Act": self._act,
            f"/{wire.CONTROL_SERVICE}/Control": self._control,
        }
        self._controller = replica.load(application, lambda: foretell.Controller(application.model))
        facts = replica.facts(application, self._controller, self._controller.cameras)
        super().__init__(application, handlers, *facts)

    def _act(self, call: Call) -> None:
        request = call.request(pb.ActRequest)
        options = wire.decode(ControlOptions, request.options)
        chunk = self._controller.act(decode_observation(request.observation), options)
        response = pb.ActResponse(chunk=wire.encode(pb.Chunk, chunk))
        call.open()  # Only now, so that the headers can share the reply's trip through the proxy.
        call.send(response, chunk)

    def _control(self, call: Call) -> None:
        first, requests = call.configured(pb.ControlRequest)
        options = wire.decode(ControlOptions, first.config.options)
        call.relay(self._controller.control(_observations(requests, call), options), _response)


def _observations(requests: Iterator[pb.ControlRequest], call: Call) -> Iterator[Observation]:
    call.open()  # This thread may run before the handler's, and no reply may precede the headers.
    for request in requests:
        if not request.HasField("observation"):
            raise InputError("after its config, each message of a stream must be an observation")
        message = request.observation
        try:
            observation = decode_observation(message)
        except (InputError, OptionError) as error:
            refusal = Chunk(episode=message.episode, step=message.step, status="refused", error=str(error))
            call.send(_response(refusal))
        else:
            yield observation


def _response(chunk: Chunk) -> pb.ControlResponse:
    return pb.ControlResponse(chunk=wire.encode(pb.Chunk, chunk))


def build(application: Application) -> serve.Application:
    return replica.bind(Control, application)
