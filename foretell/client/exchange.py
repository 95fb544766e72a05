"""One call's messages, apart from how they travel, so that both clients run the same protocol."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from operator import methodcaller
from typing import Any, ClassVar, Generic, TypeVar

from google.protobuf.message import Message

from foretell.api.errors import ForetellError
from foretell.client.channel import Link

EventT = TypeVar("EventT")


class Exchange(ABC, Generic[EventT]):
    """An input is cut into `pieces`, and each is `put`. The sender calls `take` and then `encode`.

    It has no lock. `opening`, `pieces` and `encode` may run beside the other methods, which take turns.
    """

    method: ClassVar[str]
    """Its path. On the wire every shape of call is a stream of messages each way."""
    reply: ClassVar[type[Message]]
    slow: ClassVar[bool] = False
    """`opening`, `pieces` and `encode` may block, and must stay off an event loop."""
    deferred: ClassVar[type[Exception]] = Exception
    """As in process, such an error in the inputs comes after the results of the inputs before it."""

    def __init__(self) -> None:
        self._queue: deque[Any] = deque()
        self.input_ended = False
        self.metadata: tuple[tuple[str, str], ...] = ()
        self.resumable = self.stranded = False
        """Whether it can `rewind`, and whether it is between calls."""
        self.progress = 0
        """It grows whenever the server has finished with some input."""

    @abstractmethod
    def opening(self) -> Message:
        """The first message."""

    @abstractmethod
    def receive(self, reply: Any) -> EventT | None:
        """None is a reply that is not for the caller."""

    def explain(self, error: ForetellError) -> ForetellError:
        """The error to raise for one that ended the call."""
        return error

    def pieces(self, item: Any) -> Iterable[Any]:
        return (item,)

    def put(self, piece: Any) -> None:
        self._queue.append(piece)

    @property
    def full(self) -> bool:
        """No more input should be pulled."""
        return bool(self._queue)

    @property
    def ready(self) -> bool:
        """There is something to `take`. Once the input has ended, that is true of all that is left."""
        return bool(self._queue)

    def take(self) -> Any:
        return self._queue.popleft()

    def encode(self, taken: Any) -> Any:
        return taken

    def rewind(self, cause: str) -> None:
        """The call is lost. What it left unanswered must be sent again, or be answered here."""
        raise NotImplementedError

    def leftover(self) -> EventT | None:
        """The stream has ended for good. Each call gives an event that was held in case it resumed."""
        return None

    def start(self, link: Link, *requests: object) -> Any:
        """Begin the call, on a blocking channel with its requests or on an asyncio one without."""
        method = link.channel.stream_stream(
            self.method, methodcaller("SerializeToString"), self.reply.FromString
        )
        return method(*requests, metadata=(*link.metadata, *self.metadata))

    def resume(self) -> None:
        """The server has admitted a call."""
        self.stranded = False

    @property
    def sendable(self) -> bool:
        """The sender should act: `take` if it is `ready`, and otherwise half-close."""
        return not self.stranded and (self.ready or self.input_ended)


class EagerExchange(Exchange[EventT]):
    """Its replies are received as they come, whether or not the caller is reading.

    `receive` returns None. It and `put` add events to `unread`, which `full` must bound.
    """

    def __init__(self) -> None:
        super().__init__()
        self.unread: deque[EventT] = deque()
