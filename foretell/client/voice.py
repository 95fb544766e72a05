"""The messages of a stream that speaks."""

from collections.abc import Iterator

from foretell.api.speak import SpeakEvent, SpeakInput, SpeakOptions, check_input
from foretell.api.v1 import voice_pb2 as pb
from foretell.api.wire import voice as wire
from foretell.client.exchange import Exchange

_PIECE = 1 << 16  # characters, so that a text of any length fits the limit on a message


class SpeakExchange(Exchange[SpeakEvent]):
    method = f"/{wire.SERVICE}/Speak"
    reply = pb.SpeakResponse

    def __init__(self, options: SpeakOptions) -> None:
        super().__init__()
        self._config = pb.SpeakConfig(options=wire.encode_options(options))

    def opening(self) -> pb.SpeakRequest:
        return pb.SpeakRequest(config=self._config)

    def pieces(self, item: SpeakInput) -> Iterator[pb.SpeakRequest]:
        check_input(item)
        if isinstance(item, str):
            return (wire.encode_input(item[first : first + _PIECE]) for first in range(0, len(item), _PIECE))
        return iter([wire.encode_input(item)])

    def receive(self, reply: pb.SpeakResponse) -> SpeakEvent | None:
        return wire.decode_event(reply)
