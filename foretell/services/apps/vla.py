"""The robot application: `foretell.v1.ControlService` on a `Controller`."""

from collections.abc import Iterator

import foretell
from foretell.api import wire
from foretell.api.control import Chunk, ControlOptions, Observation
from foretell.api.errors import InputError, OptionError
from foretell.api.v1 import control_pb2 as pb
from foretell.media.wire import decode_observation
from foretell.services.apps.call import Call, Pump, config_of
from foretell.services.apps.servicer import Servicer
from foretell.services.config import Application, ObservationKeys


class Service(Servicer):
    services = pb.DESCRIPTOR.services_by_name.values()

    def __init__(self, application: Application) -> None:
        self._controller = foretell.Controller(application.model)
        self.cameras = self._controller.cameras
        super().__init__(application, self._controller)
        self._controller.control([], self.defaults.apply(ControlOptions())).close()  # checks the defaults
        _check_observation_keys(application.observation, self._controller)

    def Act(self, request: pb.ActRequest, call: Call) -> pb.ActResponse:
        options = self.defaults.apply(wire.decode(ControlOptions, request.options))
        chunk = self._controller.act(decode_observation(request.observation), options)
        return pb.ActResponse(chunk=wire.encode(pb.Chunk, call.record(chunk)))

    def Control(self, requests: Iterator[pb.ControlRequest], call: Call) -> Iterator[pb.ControlResponse]:
        config, replies = config_of(next(requests)), Pump[Chunk]()
        options = self.defaults.apply(wire.decode(ControlOptions, config.options))
        chunks = self._controller.control(_observations(requests, replies), options)
        for chunk in call.relay(chunks, replies.read(chunks)):
            yield pb.ControlResponse(chunk=wire.encode(pb.Chunk, chunk))


def _check_observation_keys(keys: ObservationKeys, controller: "foretell.Controller") -> None:
    named, cameras = list(keys.cameras), list(controller.cameras)
    if cameras and (unknown := [name for name in named if name not in cameras]):
        raise OptionError(
            f"vla.observation.cameras has {unknown[0]!r}, and the policy's cameras are {cameras}"
        )
    if not cameras and len(named) > 1:
        raise OptionError(f"vla.observation.cameras has {named}, and the policy takes one picture")
    if keys.default_instruction is not None:
        try:
            controller.check_instruction(keys.default_instruction)
        except InputError as error:
            raise OptionError(f"vla.observation.default_instruction cannot be used: {error}") from error


def _observations(requests: Iterator[pb.ControlRequest], replies: Pump[Chunk]) -> Iterator[Observation]:
    for request in requests:
        if not request.HasField("observation"):
            raise InputError("after its config, each message of a stream must be an observation")
        message = request.observation
        try:
            yield decode_observation(message)
        except (InputError, OptionError) as error:
            replies.put(Chunk(episode=message.episode, step=message.step, status="refused", error=str(error)))
