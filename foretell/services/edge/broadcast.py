"""Named speech streams, and those who follow their captions."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field

from foretell.api import wire
from foretell.api.events import Final, Partial
from foretell.api.v1 import speech_pb2 as pb
from foretell.services.edge.names import StreamNames

METHOD = f"/{wire.SPEECH_SERVICE}/StreamTranscribe"

_UNREAD = 64  # a follower that is further behind loses the oldest


@dataclass
class _Audience:
    queues: set[asyncio.Queue[Partial | Final]] = field(default_factory=set)
    stream_id: str = ""
    final_ends: dict[int, float] = field(default_factory=dict)
    """By channel, where that stream's last final ended. It may repeat earlier results after it resumes."""

    def show(self, stream_id: str, event: Partial | Final) -> None:
        if stream_id != self.stream_id:
            self.stream_id, self.final_ends = stream_id, {}
        if (event.start + event.end) / 2 < self.final_ends.get(event.channel, 0):
            return
        if isinstance(event, Final) and event.interrupted:  # A resumed stream will say it again.
            span = {"start": event.start, "end": event.end}
            event = Partial(settled="", tentative=event.text, channel=event.channel, **span)
        elif isinstance(event, Final):
            self.final_ends[event.channel] = event.end
        for queue in self.queues:
            if queue.full():
                queue.get_nowait()
            queue.put_nowait(event)


class Broadcast:
    def __init__(self) -> None:
        self._publishers = StreamNames[object]()
        self._audiences: dict[tuple[str, str], _Audience] = {}

    @contextlib.asynccontextmanager
    async def publishing(
        self, tenant: str, name: str, stream_id: str
    ) -> AsyncIterator[tuple[Callable[[], None], Callable[[bytes | Partial | Final], None]]]:
        """Hold a name. Give the function of `holding`, and one that publishes an event or a reply's bytes."""
        key = tenant, name

        def publish(reply: bytes | Partial | Final) -> None:
            if key in self._audiences and self._publishers.get(*key) is publish:
                if isinstance(reply, bytes):
                    reply = wire.decode_oneof(pb.StreamTranscribeResponse.FromString(reply))
                if isinstance(reply, Partial | Final):
                    self._audiences[key].show(stream_id, reply)

        async with self._publishers.holding(tenant, name, stream_id, publish) as heard:
            yield heard, publish

    @contextlib.contextmanager
    def following(self, tenant: str, name: str) -> Iterator[asyncio.Queue[Partial | Final]]:
        queues = self._audiences.setdefault((tenant, name), _Audience()).queues
        queues.add(queue := asyncio.Queue[Partial | Final](_UNREAD))
        try:
            yield queue
        finally:
            queues.remove(queue)
            if not queues:
                del self._audiences[tenant, name]
