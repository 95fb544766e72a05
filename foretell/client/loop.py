"""A robot's side of a control stream: a fixed-rate loop that requests each chunk before it is needed."""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, Self

from foretell.api.control import Action, Chunk, ControlOptions, Observation
from foretell.api.errors import InputError, OptionError, UnavailableError
from foretell.api.options import check_range
from foretell.api.shutdown import Closeable

if TYPE_CHECKING:
    from foretell.client.client import Client

_LATENCY_WINDOW = 8  # the slowest of this many replies predicts how many actions run before the next


class ChunkStream(Protocol):
    def __iter__(self) -> Iterator[Chunk]: ...

    def close(self) -> None: ...


class SupportsControl(Protocol):
    """A `Controller` or a `Client`."""

    def control(self, observations: Iterable[Observation], options: ControlOptions = ...) -> ChunkStream: ...


@dataclass(frozen=True)
class NamedPolicy:
    """A server's policy, whose streams the web page can watch under `name`."""

    client: "Client"
    name: str

    def control(
        self, observations: Iterable[Observation], options: ControlOptions = ControlOptions()
    ) -> ChunkStream:
        return self.client.control(observations, options, name=self.name)


def named(policy: SupportsControl, name: str | None) -> SupportsControl:
    if name is None:
        return policy
    from foretell.client.client import Client  # here, so that a policy in this process needs no gRPC

    if not isinstance(policy, Client):
        raise OptionError("only a server's streams can have a name, so the policy must be a Client")
    return NamedPolicy(policy, name)


@dataclass(frozen=True, kw_only=True)
class Tick:
    step: int
    """The actions given out before this tick."""
    action: Action | None
    """None means that the loop has run dry. Hold the robot still: the step does not advance."""
    chunk: Chunk | None = None
    """The reply that came since the last tick, if one did. It is `lost` while a client has no server."""
    latency: float = 0.0
    """Seconds from that reply's observation to its arrival."""


class ControlLoop(Closeable):
    """Iterate over it, and carry out each tick's action. One loop is one episode.

    `observe` is called between ticks, when half of a chunk is left. The loop sets the observation's `step`,
    `scheduled` and `dry_steps`, and its `deadline` if it has none. `rate` is ticks a second; None waits for
    each reply, as a paused simulator can. Where chunks overlap, the older has the weight `blend`. The
    policy's limit on a step holds from each tick to the next, also where one chunk gives way to another.
    With a `name`, which needs a `Client`, the server's web page can watch the robot.
    """

    def __init__(
        self,
        policy: SupportsControl,
        observe: Callable[[], Observation],
        rate: float | None,
        options: ControlOptions = ControlOptions(),
        *,
        blend: float = 0.3,
        name: str | None = None,
    ) -> None:
        if rate is not None:
            check_range("rate", rate, 0.01, 10_000)
        check_range("blend", blend, 0, 1)
        self._observe, self._rate, self._blend = observe, rate, blend
        self._actions: deque[Action] = deque()
        self._step = self._horizon = self._dry_steps = 0
        self._last_action: Action | None = None  # from which the next is a step, while the robot is moving
        self._max_change: tuple[float, ...] = ()
        self._latencies: deque[float] = deque(maxlen=_LATENCY_WINDOW)
        self._requests: queue.SimpleQueue[Observation | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[tuple[Chunk, float] | Exception] = queue.SimpleQueue()
        self._chunks = named(policy, name).control(iter(self._requests.get, None), options)
        self._ticks = self._run()
        threading.Thread(target=self._receive, name="foretell-loop", daemon=True).start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Tick:
        """Raises `InputError` if an observation is refused, and the stream's error if it fails."""
        return next(self._ticks)

    def close(self) -> None:
        self._requests.put(None)
        self._chunks.close()

    def _receive(self) -> None:
        try:
            for chunk in self._chunks:
                self._replies.put((chunk, time.monotonic()))
            raise UnavailableError("the control stream has ended")
        except Exception as error:
            self._replies.put(error)

    def _run(self) -> Generator[Tick, None, None]:
        sent_at, next_tick = None, -math.inf
        try:
            while True:
                if sent_at is None and len(self._actions) <= self._horizon // 2:
                    sent_at = self._send_observation()
                if self._rate is not None:
                    # A tick that is a whole period late starts the count afresh, so that no burst follows.
                    now, period = time.monotonic(), 1 / self._rate
                    next_tick = next_tick + period if next_tick + 2 * period > now else now
                    time.sleep(max(next_tick - now, 0))
                chunk, latency = None, 0.0
                if (sent_at is not None and self._rate is None) or not self._replies.empty():
                    if isinstance(reply := self._replies.get(), Exception):
                        raise reply
                    assert sent_at is not None
                    chunk, received_at = reply
                    latency, sent_at = received_at - sent_at, None
                    if chunk.status != "lost":
                        self._latencies.append(latency)
                        self._merge(chunk)
                step, action = self._step, self._next_action()
                self._step += action is not None
                self._dry_steps += action is None and step > 0
                yield Tick(step=step, action=action, chunk=chunk, latency=latency)
        finally:
            self.close()

    def _next_action(self) -> Action | None:
        if not self._actions:
            return None
        action = self._actions.popleft()
        if self._last_action is not None and self._max_change:
            bounds = zip(action, self._last_action, self._max_change, strict=True)
            action = tuple(min(max(value, last - limit), last + limit) for value, last, limit in bounds)
        self._last_action = action
        return action

    def _send_observation(self) -> float:
        """Send it with the actions that will run before its reply comes, and return the time."""
        observation, sent_at = self._observe(), time.monotonic()
        if not isinstance(observation, Observation):
            raise InputError(f"observe must return an Observation, not {type(observation).__name__}")
        if not self._actions:  # The robot stands still, maybe elsewhere, so the reply starts from its state.
            self._last_action = None
        num_scheduled, deadline = 0, observation.deadline
        if self._rate is not None and self._actions:
            num_scheduled = int(max(self._latencies) * self._rate)
            deadline = deadline or len(self._actions) / self._rate
        scheduled = list(self._actions)[:num_scheduled]
        counts: dict[str, Any] = {"step": self._step, "dry_steps": self._dry_steps}
        self._requests.put(replace(observation, scheduled=scheduled, deadline=deadline, **counts))
        return sent_at

    def _merge(self, chunk: Chunk) -> None:
        """Blend a chunk into the queued actions. A gripper is open or closed, so it takes the new value."""
        if chunk.status == "refused":
            raise InputError(chunk.error)
        self._horizon = max(self._horizon, len(chunk.actions))
        if chunk.actions:
            self._max_change = chunk.max_change
        actions, executed = self._actions, self._step - chunk.step
        for index, new in enumerate(chunk.actions[executed:]):
            if index == len(actions):
                actions.append(new)
            else:
                actions[index] = tuple(
                    value if dim in chunk.grippers else value + self._blend * (old - value)
                    for dim, (old, value) in enumerate(zip(actions[index], new, strict=True))
                )
