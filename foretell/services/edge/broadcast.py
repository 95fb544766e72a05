"""Named speech streams, and those who follow their captions."""

import asyncio
import contextlib
from collections.abc import Iterator

from foretell.api import wire
from foretell.api.events import Final, Partial
from foretell.api.v1 import speech_pb2 as pb

METHOD = f"/{wire.SPEECH_SERVICE}/StreamTranscribe"

_UNREAD = 64  # a follower that is further behind loses the oldest


class Broadcast:
    """Each tenant has its own names, so nobody follows or writes into the stream of another API key."""

    def __init__(self) -> None:
        self._followers: dict[tuple[str, str], set[asyncio.Queue[Partial | Final]]] = {}

    def publish(self, tenant: str, name: str, reply: bytes) -> None:
        if (tenant, name) in self._followers:
            event = wire.decode_oneof(pb.StreamTranscribeResponse.FromString(reply))
            if isinstance(event, Final) and event.interrupted:  # A resumed stream will say it again.
                span = {"start": event.start, "end": event.end}
                event = Partial(settled="", tentative=event.text, channel=event.channel, **span)
            if isinstance(event, Partial | Final):
                for queue in self._followers[tenant, name]:
                    if queue.full():
                        queue.get_nowait()
                    queue.put_nowait(event)

    @contextlib.contextmanager
    def following(self, tenant: str, name: str) -> Iterator[asyncio.Queue[Partial | Final]]:
        queue = asyncio.Queue[Partial | Final](_UNREAD)
        self._followers.setdefault((tenant, name), set()).add(queue)
        try:
            yield queue
        finally:
            self._followers[tenant, name].remove(queue)
            if not self._followers[tenant, name]:
                del self._followers[tenant, name]
