"""Runs a blocking decoder as a coroutine.

FFmpeg asks for bytes through a callback, from which nothing can be yielded, and takes "none yet" for the
end. Yet a flush must be answered while FFmpeg waits there, perhaps in the middle of a packet. So the
decoder gets a thread for the sake of its stack. The two threads take turns and never run together, which
keeps the output deterministic, and the caller's iterator is only ever advanced on the caller's thread.
"""

import itertools
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from queue import SimpleQueue
from typing import TypeVar

from foretell.api.events import Flush

T = TypeVar("T")


class _Abandoned(BaseException):
    """Unwinds the decoder when the caller has gone."""


class _Hungry:
    """The decoder can do no more without bytes."""


class _Finished:
    """The decoder has returned."""


def relay(
    chunks: Iterable[bytes | Flush],
    decode: Callable[[Iterator[bytes]], Iterator[T]],
    when_idle: Callable[[], Iterator[T]],
) -> Generator[T | Flush, None, None]:
    """Yield what `decode` makes of the bytes, with each flush in its place.

    `when_idle` gives what the decoder is holding back, each time it runs out of bytes.
    """
    outbox: SimpleQueue[T | _Hungry | _Finished | BaseException] = SimpleQueue()
    inbox: SimpleQueue[bytes | None] = SimpleQueue()

    def hand_over(message: T | _Hungry) -> bytes:
        outbox.put(message)
        reply = inbox.get()
        if reply is None:
            inbox.put(None)  # For any later turn, so that unwinding cannot block.
            raise _Abandoned
        return reply

    def work() -> None:
        try:
            for item in decode(iter(lambda: hand_over(_Hungry()), b"")):
                hand_over(item)
            outbox.put(_Finished())
        except _Abandoned:
            pass
        except BaseException as error:
            outbox.put(error)

    source = itertools.chain(chunks)  # Once this has ended, it does not ask `chunks` again.
    thread = threading.Thread(target=work, name="foretell-decoder", daemon=True)
    thread.start()
    try:
        while not isinstance(message := outbox.get(), _Finished):
            if isinstance(message, BaseException):
                raise message
            if isinstance(message, _Hungry):
                yield from when_idle()
                inbox.put((yield from _next_bytes(source)))
            else:
                yield message
                inbox.put(b"")
    finally:
        inbox.put(None)
        if not sys.is_finalizing():  # By then daemon threads no longer run.
            thread.join()
    # Tags may follow the audio, and flushes among them still need their answer.
    while (yield from _next_bytes(source)):
        pass


def _next_bytes(source: Iterator[bytes | Flush]) -> Generator[Flush, None, bytes]:
    """Yield flushes up to the next bytes and return those: empty at the end."""
    for chunk in source:
        if isinstance(chunk, Flush):
            yield chunk
        elif chunk:
            return chunk
    return b""
