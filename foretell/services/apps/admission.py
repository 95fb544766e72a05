"""Which calls a replica takes. A call holds a share of the model only while it uses it."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

from foretell.api.errors import OverloadedError
from foretell.api.events import Final, Flush, Partial

START_SECONDS = 1.0
"""How long a new stream keeps its share with nothing sent but its config."""
REST_SECONDS = 3.0
"""How long a stream keeps its share after its last message, or a live one after its last sound."""
SPEECH_SECONDS = 8.0
"""How long a live stream keeps it after its last words, with sound that is not speech. Half, at first."""

_POLL_SECONDS = 0.02


class Share:
    """One call's claim on the model. A stream that lets it lapse stays open, and takes it back unasked."""

    def __init__(self) -> None:
        self.until = math.inf
        self.used = False
        """Whether the call has shown that it needs the model. Until then it may prove to be idle."""

    def await_input(self) -> None:
        self.until = time.monotonic() + (REST_SECONDS if self.used else START_SECONDS)

    def take_input(self) -> None:
        self.until, self.used = math.inf, True

    def give(self, event: object) -> None:
        self.until = max(self.until, time.monotonic() + REST_SECONDS)


class Admission:
    """Admits calls while fewer than `limit()` hold a share."""

    def __init__(self, noun: str, limit: Callable[[], int], share: Callable[[], Share] = Share) -> None:
        self.limit, self._noun, self._new_share = limit, noun, share
        self._shares: set[Share] = set()
        self._lock = threading.Lock()

    def held(self) -> list[Share]:
        now = time.monotonic()
        return [share for share in list(self._shares) if share.until > now]

    @contextlib.contextmanager
    def admit(self) -> Iterator[Share]:
        """A caller is refused for the sake of busy calls, and not for new ones that turn out to be idle.

        So while the last shares are with calls that have not used them yet, it waits to see. In a burst
        of real callers that takes as long as their first message.
        """
        began = time.monotonic()
        with self._lock:
            while len(held := self.held()) >= (limit := self.limit()):
                used, waited = sum(other.used for other in held), time.monotonic() - began
                if not used and waited > REST_SECONDS:
                    break
                if used >= limit or (used and waited > START_SECONDS):
                    raise OverloadedError(
                        f"the server is at its limit of {limit} {self._noun}; try again later"
                    )
                time.sleep(_POLL_SECONDS)
            self._shares.add(share := self._new_share())
        try:
            yield share
        finally:
            self._shares.discard(share)


class LiveShare(Share):
    """A live speech stream's, which follows its audio and not its messages: a muted microphone sends too."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self.until, self.used = self._began + START_SECONDS, False
        self._speech_due = self._began + SPEECH_SECONDS / 2

    def await_input(self) -> None: ...

    def take_input(self) -> None: ...

    def hear(self, chunk: bytes | Flush) -> bytes | Flush:
        """Digital silence is one byte over and over, in every raw encoding."""
        if isinstance(chunk, bytes) and chunk.strip(chunk[:1]):
            self.used, self.until = True, min(time.monotonic() + REST_SECONDS, self._speech_due)
        else:
            self.until = max(self.until, self._began + REST_SECONDS)
        return chunk

    def give(self, event: object) -> None:
        if isinstance(event, Partial | Final):
            self._speech_due = time.monotonic() + SPEECH_SECONDS
            super().give(event)
