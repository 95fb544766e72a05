"""The vision-language application: `foretell.v1.VisionService` on a `Describer`."""

from collections.abc import Iterator

from ray import serve

import foretell
from foretell.api import wire
from foretell.api.v1 import vision_pb2 as pb
from foretell.api.vision import DescribeOptions, Frame, VideoInput
from foretell.media.wire import decode_input, decode_messages
from foretell.services.apps.call import Call
from foretell.services.apps.ingress import Ingress
from foretell.services.config import Application
from foretell.services.runtime import replica
from foretell.services.tunnel import Route

ROUTES = (
    Route(
        service=wire.VISION_SERVICE, stubs=pb.__name__, patient={"Watch": pb.WatchRequest.FRAME_FIELD_NUMBER}
    ),
)


class VisionLanguage(Ingress):
    def __init__(self, application: Application) -> None:
        handlers = {f"/{wire.VISION_SERVICE}/Chat": self._chat, f"/{wire.VISION_SERVICE}/Watch": self._watch}
        self._describer = replica.load(application, lambda: foretell.Describer(application.model))
        super().__init__(application, handlers, *replica.facts(application, self._describer))

    def _chat(self, call: Call) -> None:
        request = call.request(pb.ChatRequest)
        messages, options = decode_messages(request), wire.decode(DescribeOptions, request.options)
        events = self._describer.chat(messages, options, cache_salt=call.cache_salt)
        call.relay(events, lambda event: wire.encode_oneof(pb.ChatResponse, event))

    def _watch(self, call: Call) -> None:
        first, requests = call.configured(pb.WatchRequest)
        config = first.config
        inputs = _inputs(requests, call, acknowledge=config.acknowledge)
        options = wire.decode(DescribeOptions, config.options)
        live = config.live or not config.HasField("live")
        events = self._describer.watch(inputs, options, cache_salt=call.cache_salt, live=live)
        call.relay(events, lambda event: wire.encode_oneof(pb.WatchResponse, event))


def _inputs(requests: Iterator[pb.WatchRequest], call: Call, *, acknowledge: bool) -> Iterator[VideoInput]:
    call.open()  # This thread may run before the handler's, and no reply may precede the headers.
    for item in map(decode_input, requests):
        if acknowledge and isinstance(item, Frame):
            call.send(pb.WatchResponse(taken=pb.Taken()))
        yield item


def build(application: Application) -> serve.Application:
    return replica.bind(VisionLanguage, application)
