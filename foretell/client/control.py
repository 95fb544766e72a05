"""The messages of a robot's calls."""

import contextlib
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from foretell.api.control import Chunk, ControlOptions, Observation
from foretell.api.errors import InputError
from foretell.api.v1 import control_pb2 as pb
from foretell.api.wire import control as wire
from foretell.client.exchange import EagerExchange, Exchange
from foretell.media.wire import encode_act, encode_observation

_UNREAD_CHUNKS = 256  # beyond these, no more observations are read
_SPENT = 1e-9  # a deadline that has passed; the policy answers `expired`


class ActExchange(Exchange[Chunk]):
    method = f"/{wire.SERVICE}/Act"
    reply = pb.ActResponse
    slow = True

    def __init__(self, observation: Observation, options: ControlOptions) -> None:
        super().__init__()
        self._observation, self._options, self._arrived = observation, options, time.monotonic()
        self.input_ended = True

    def opening(self) -> pb.ActRequest:
        request = encode_act(self._observation, self._options)
        _shorten_deadline(request.observation, self._arrived)
        return request

    def receive(self, reply: pb.ActResponse) -> Chunk:
        return wire.decode_chunk(reply.chunk)


class _Held(NamedTuple):
    request: pb.ControlRequest
    arrived: float


class ControlExchange(EagerExchange[Chunk]):
    """Holds the newest observation until the last one has its chunk, and answers those that it replaces.

    So none grows stale in the buffers on the way, and a round trip is one message in each direction.
    """

    method = f"/{wire.SERVICE}/Control"
    reply = pb.ControlResponse
    slow = True

    def __init__(self, options: ControlOptions) -> None:
        super().__init__()
        self._config = pb.ControlConfig(options=wire.encode_options(options))
        self._newest: _Held | None = None
        self._on_the_way: deque[tuple[int, int]] = deque()
        """Episodes and steps."""
        self._cause, self.resumable = "", True

    def rewind(self, cause: str) -> None:
        """No observation is sent twice, or late: the robot has moved on since."""
        if self._newest is not None:
            observation, self._newest = self._newest.request.observation, None
            self._on_the_way.append((observation.episode, observation.step))
        self._cause = cause
        self.unread += (Chunk(episode=e, step=s, status="lost", error=cause) for e, s in self._on_the_way)
        self._on_the_way.clear()

    def resume(self) -> None:
        self.rewind(self._cause)
        super().resume()

    def opening(self) -> pb.ControlRequest:
        return pb.ControlRequest(config=self._config)

    def pieces(self, item: Observation) -> Iterable[_Held | Chunk]:
        arrived = time.monotonic()
        try:
            return (_Held(encode_observation(item), arrived),)
        except InputError as error:
            if not isinstance(item, Observation):
                raise
            return (Chunk(episode=item.episode, step=item.step, status="refused", error=str(error)),)

    def put(self, piece: _Held | Chunk) -> None:
        if self._newest is not None:
            old = self._newest.request.observation
            self.unread.append(Chunk(episode=old.episode, step=old.step, status="replaced"))
        if isinstance(piece, Chunk):
            self.unread.append(piece)
        self._newest = piece if isinstance(piece, _Held) else None

    @property
    def full(self) -> bool:
        # One that is free to go leaves first. As in process, only a busy policy lets it be replaced.
        return (self.ready and not self.stranded) or len(self.unread) >= _UNREAD_CHUNKS

    @property
    def ready(self) -> bool:
        return self._newest is not None and (self.input_ended or not self._on_the_way)

    def take(self) -> pb.ControlRequest:
        assert self._newest is not None
        (request, arrived), self._newest = self._newest, None
        self._on_the_way.append((request.observation.episode, request.observation.step))
        _shorten_deadline(request.observation, arrived)
        return request

    def receive(self, reply: pb.ControlResponse) -> None:
        if reply.HasField("chunk"):
            self.unread.append(chunk := wire.decode_chunk(reply.chunk))
            self.progress += 1
            with contextlib.suppress(ValueError):
                self._on_the_way.remove((chunk.episode, chunk.step))


def _shorten_deadline(observation: pb.Observation, arrived: float) -> None:
    """By the time that it has spent in this client."""
    if observation.HasField("deadline"):
        observation.deadline = max(observation.deadline - (time.monotonic() - arrived), _SPENT)
