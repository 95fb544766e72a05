"""The vision-language application: `foretell.v1.VisionService` on a `Describer`."""

from collections.abc import Iterator

import foretell
from foretell.api import wire
from foretell.api.v1 import vision_pb2 as pb
from foretell.api.vision import DescribeOptions, Frame, VideoInput
from foretell.media.wire import decode_input, decode_messages
from foretell.services.apps.call import Call, Pump, config_of
from foretell.services.apps.servicer import Servicer
from foretell.services.config import Application

_TAKEN = pb.WatchResponse(taken=pb.Taken())


class Service(Servicer):
    services = pb.DESCRIPTOR.services_by_name.values()

    def __init__(self, application: Application) -> None:
        self._describer = foretell.Describer(application.model)
        super().__init__(application, self._describer)
        self._describer.watch([], self.defaults.apply(DescribeOptions())).close()  # checks the defaults

    def Chat(self, request: pb.ChatRequest, call: Call) -> Iterator[pb.ChatResponse]:
        messages = decode_messages(request)
        options = self.defaults.apply(wire.decode(DescribeOptions, request.options))
        for event in call.relay(self._describer.chat(messages, options, cache_salt=call.cache_salt)):
            yield wire.encode_oneof(pb.ChatResponse, event)

    def Watch(self, requests: Iterator[pb.WatchRequest], call: Call) -> Iterator[pb.WatchResponse]:
        config, replies = config_of(next(requests)), Pump[object]()

        def inputs() -> Iterator[VideoInput]:
            for item in map(decode_input, requests):
                if config.acknowledge and isinstance(item, Frame):
                    replies.put(_TAKEN)
                yield item

        options = self.defaults.apply(wire.decode(DescribeOptions, config.options))
        live = config.live or not config.HasField("live")
        events = self._describer.watch(inputs(), options, cache_salt=call.cache_salt, live=live)
        for event in call.relay(events, replies.read(events)):
            yield _TAKEN if event is _TAKEN else wire.encode_oneof(pb.WatchResponse, event)
