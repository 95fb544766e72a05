"""Runs an exchange on threads."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

import grpc

from foretell.api.errors import ForetellError
from foretell.api.events import Done
from foretell.client.channel import is_open, to_error
from foretell.client.exchange import EagerExchange, EventT, Exchange


class RemoteStream(Iterator[EventT]):
    """A stream's events. Close it, or use `with`, if you may stop before the end."""

    def __init__(
        self, channel: grpc.Channel, address: str, exchange: Exchange[EventT], inputs: Iterable[object] = ()
    ) -> None:
        self._address = address
        self._exchange = exchange
        self._changed = threading.Condition()
        self._closed = False
        self._ended = False
        self._failure: BaseException | None = None
        inputs = iter(inputs)
        self._call: Any = exchange.start(channel, self._requests(exchange.opening()))
        if not self._call.add_callback(self._end):
            self._end()
        try:
            if not is_open(self._call.initial_metadata()):
                raise self._error()
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._pull, args=(inputs,), name="foretell-inputs", daemon=True).start()

    def __next__(self) -> EventT:
        if (event := self._next_event()) is not None:
            return event
        if self._closed or (self._failure is None and self._call.code() is grpc.StatusCode.OK):
            raise StopIteration
        error = self._failure or self._error()
        self.close()
        raise error

    def close(self) -> None:
        """Cancel the stream. Any thread may call this, more than once."""
        self._closed = True
        self._call.cancel()
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next_event(self) -> EventT | None:
        """None once the call has ended, however it did."""
        with contextlib.suppress(grpc.RpcError):
            while not self._closed:
                reply = next(self._call, None)
                if reply is None:
                    break
                with self._changed:
                    event = self._exchange.receive(reply)
                    self._changed.notify_all()
                if event is not None and not (isinstance(event, Done) and self._failure):
                    return event
        return None

    def _error(self) -> ForetellError:
        error = to_error(
            self._call.code(), self._call.details(), self._call.trailing_metadata(), self._address
        )
        return self._exchange.explain(error)

    def _end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _fail(self, error: BaseException) -> None:
        if not self._ended:
            self._failure = self._failure or error
        if not isinstance(error, self._exchange.deferred):
            self._call.cancel()
        self._end_input()

    def _end_input(self) -> None:
        with self._changed:
            self._exchange.input_ended = True
            self._changed.notify_all()

    def _pull(self, inputs: Iterator[object]) -> None:
        exchange = self._exchange
        try:
            for item in inputs:
                for piece in exchange.pieces(item):
                    with self._changed:
                        exchange.put(piece)
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: self._ended or not exchange.full)
                if self._ended:
                    return
        except BaseException as error:
            self._fail(error)
        self._end_input()

    def _requests(self, opening: object) -> Iterator[object]:
        yield opening
        exchange = self._exchange
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._ended or exchange.input_ended or exchange.ready)
                    if self._ended or not exchange.ready:
                        return
                    taken = exchange.take()
                    self._changed.notify_all()
                yield exchange.encode(taken)
        except Exception as error:  # gRPC would log it, and report only that the call was cancelled.
            self._fail(error)


class EagerStream(RemoteStream[EventT]):
    """Receives on a thread of its own, so that sending never waits for the caller to read."""

    def __init__(
        self, channel: grpc.Channel, address: str, exchange: EagerExchange[EventT], inputs: Iterable[object]
    ) -> None:
        super().__init__(channel, address, exchange, inputs)
        self._unread = exchange.unread
        self._received = False
        threading.Thread(target=self._receive, name="foretell-replies", daemon=True).start()

    def _receive(self) -> None:
        try:
            super()._next_event()
        except Exception as error:
            self._failure = self._failure or error
            self._call.cancel()
        with self._changed:
            self._received = True
            self._changed.notify_all()

    def _next_event(self) -> EventT | None:
        with self._changed:
            self._changed.wait_for(lambda: self._unread or self._received or self._closed)
            if self._closed or not self._unread:
                return None
            if self._exchange.full:
                self._changed.notify_all()
            return self._unread.popleft()
