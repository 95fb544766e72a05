"""One control stream's life. A thread takes observations as they come, and another answers the newest."""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import CancelledError, Future

from foretell.api.control import Chunk, Observation, Status, check_observation
from foretell.api.errors import InputError, OptionError, OverloadedError
from foretell.pipelines.outbox import ClosedError, Outbox
from foretell.vla.session import Session


class ControlStream:
    """Work in progress is finished, or a robot that sent faster than the policy would never get an action."""

    def __init__(self, session: Session, outbox: Outbox[Chunk]) -> None:
        self._session, self._outbox = session, outbox
        self._changed = threading.Condition()
        self._waiting: tuple[Observation, float] | None = None
        self._ended = False
        self._error: BaseException | None = None

    def start(self, observations: Iterable[Observation]) -> None:
        closing: Future[None] = Future()
        closing.add_done_callback(lambda _: self._end())
        self._outbox.watch(closing)
        threading.Thread(
            target=self._read, args=(observations,), name="foretell-control", daemon=True
        ).start()
        threading.Thread(target=self._work, name="foretell-control", daemon=True).start()

    def _read(self, observations: Iterable[Observation]) -> None:
        try:
            for observation in observations:
                arrived = time.monotonic()
                check_observation(observation)
                self._outbox.wait_for_room()
                with self._changed:
                    if self._ended:
                        return
                    if self._waiting is not None:
                        self._outbox.put(_empty(self._waiting[0], "replaced"))
                    self._waiting = observation, arrived
                    self._changed.notify()
        except BaseException as error:
            self._error = None if isinstance(error, ClosedError) else error
        finally:
            self._end()

    def _end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify()

    def _work(self) -> None:
        try:
            while (work := self._next()) is not None:
                try:
                    self._outbox.put(self._session.answer(*work, self._outbox.watch))
                except (InputError, OptionError, OverloadedError) as error:
                    self._outbox.put(_empty(work[0], "refused", str(error)))
        except CancelledError:
            pass
        except BaseException as error:
            self._error = error
        self._end()
        self._outbox.finish(self._error)

    def _next(self) -> tuple[Observation, float] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._ended)
            work, self._waiting = self._waiting, None
        return work


def _empty(observation: Observation, status: Status, error: str = "") -> Chunk:
    return Chunk(episode=observation.episode, step=observation.step, status=status, error=error)
