"""One call in a replica, as a servicer's method sees it."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from foretell.api.control import Chunk
from foretell.api.errors import InputError
from foretell.api.events import Final, Partial, Transcript
from foretell.api.speak import Audio, Spoken
from foretell.api.vision import Answer, Delta
from foretell.api.wire import OPEN_KEY
from foretell.pipelines.stream import EventQueue, Stream, StreamWorker
from foretell.services.apps.admission import Share
from foretell.services.hop import Report

T = TypeVar("T")
_Request = TypeVar("_Request", bound=Message)

_FALLBACKS = ("fusion_timeout", "loop_retry", "split_retry", "window_retry")


class Pump(StreamWorker[T]):
    """Reads a blocking iterator on a thread of its own, so that another can add an item or end the wait."""

    def __init__(self) -> None:
        super().__init__(max_unread_events=1)

    def put(self, item: T) -> None:
        self.events.put(item)
        self.events.wait_for_room()

    def read(self, source: Iterable[T]) -> Iterator[T]:
        self._source = source
        return Stream(self.start())

    def run(self) -> None:
        for item in self._source:
            self.put(item)


class Call:
    def __init__(
        self, context: grpc.ServicerContext, share: Share, cache_salt: str, report: Callable[[Report], None]
    ) -> None:
        self.share = share
        self.cache_salt = cache_salt
        """From the caller's API key. Any cache that outlives the call must be keyed by it."""
        self._context, self._report = context, report
        self._opened, self._first_output, self._heard = False, True, time.monotonic()

    def open(self) -> None:
        """Tell the client that it is admitted and its request is good. Once is enough."""
        if not self._opened:
            self._opened = True
            self._context.send_initial_metadata(((OPEN_KEY, "1"),))

    def closing(self, events: Stream[T] | EventQueue[T]) -> contextlib.AbstractContextManager[object]:
        """Close a pipeline's stream, and so cancel its work, when the block ends or the client goes away."""
        if not self._context.add_callback(events.close):
            events.close()
        return events

    def relay(self, events: Stream[Any], source: Iterable[object] | None = None) -> Iterator[Any]:
        """Open the call and give a stream's events. `source` is another way to read them."""
        with self.closing(events):
            self.open()
            yield from map(self.record, source or events)

    def receive(self, requests: Iterator[_Request]) -> Iterator[_Request]:
        """The messages after a stream's first. The share lapses while the client has nothing to say."""
        self.share.await_input()
        for request in requests:
            self._heard = time.monotonic()
            self.share.take_input()
            yield request
            self.share.await_input()
        self.share.take_input()

    def record(self, event: T) -> T:
        """Count an event in the metrics."""
        self.share.give(event)
        report, waited = self._report, time.monotonic() - self._heard
        if isinstance(event, Partial | Final) and event.lag:
            report(("latency", type(event).__name__.lower(), event.lag))
        elif isinstance(event, Chunk | Transcript):
            report(("latency", type(event).__name__.lower(), waited))
        elif isinstance(event, Delta | Audio) and self._first_output:
            self._first_output = False
            report(("latency", "first_output", waited))
        if isinstance(event, Final | Transcript | Answer | Chunk | Spoken):
            report(("tokens", "", event.stats.tokens))
            report(("passes", "", event.stats.passes))
            for name in set(event.stats.lossy).intersection(_FALLBACKS):
                report(("fallbacks", name, 1))
        if isinstance(event, Chunk) and event.status in ("partial", "expired"):
            report(("deadline_misses", "", 1))
        return event


def config_of(first: Message, field: str = "config") -> Any:
    if not first.HasField(field):
        raise InputError(f"the first message of a stream must be its {field}")
    return getattr(first, field)
