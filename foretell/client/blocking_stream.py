"""Runs an exchange on threads."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

import grpc

from foretell.api.errors import ForetellError
from foretell.api.events import Done
from foretell.api.shutdown import close_at_exit
from foretell.client.channel import Link, Patience, is_open, to_error
from foretell.client.exchange import EagerExchange, EventT, Exchange


class RemoteStream(Iterator[EventT]):
    """A stream's events. Close it, or use `with`, if you may stop before the end."""

    def __init__(self, link: Link, exchange: Exchange[EventT], inputs: Iterable[object] = ()) -> None:
        self._link, self._exchange = link, exchange
        self._patience = Patience(link.resume_seconds if exchange.resumable else 0)
        self._changed = threading.Condition()
        self._closed = self._ended = self._lost = False
        self._failure: BaseException | None = None
        self._call: Any = None
        self._attempt = 0
        """Each call's sender stops when this changes."""
        inputs = iter(inputs)
        try:
            if not self._connect():
                raise self._error()
        except BaseException:
            self.close()
            raise
        close_at_exit(self)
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
        if self._call is not None:
            self._call.cancel()
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _connect(self) -> bool:
        self._call = call = self._exchange.start(
            self._link, self._requests(self._exchange.opening(), self._attempt)
        )
        if self._closed:
            call.cancel()
        if not is_open(call.initial_metadata()):
            return False
        attempt = self._attempt

        def over() -> None:
            with self._changed:
                if attempt == self._attempt:
                    self._exchange.stranded = self._patience.allows(call.code())
                    self._ended |= not self._exchange.stranded
                    self._changed.notify_all()

        with self._changed:
            if self._exchange.stranded:
                self._exchange.resume()
            self._changed.notify_all()
        if not call.add_callback(over):
            over()
        return True

    def _resume(self) -> bool:
        """Whether another call has taken the place of the one that ended."""
        exchange, patience = self._exchange, self._patience
        again = not self._closed and patience.broke(self._call.code(), exchange.progress)
        while again and isinstance(self._failure, exchange.deferred | None):
            with self._changed:
                exchange.stranded, self._attempt = True, self._attempt + 1
                exchange.rewind(str(self._error()))
                self._changed.notify_all()
                if self._changed.wait_for(lambda: self._closed, patience.delay()):
                    break
            try:
                if self._connect():
                    return True
            except ValueError:  # gRPC's word for a client that has been closed
                break
            again = patience.refused(self._call.code())
        self._end()
        return False

    def _next_event(self) -> EventT | None:
        """None once the stream has ended, however it did."""
        while not (self._closed or self._lost):
            try:
                reply = next(self._call)
            except StopIteration:
                break
            except grpc.RpcError:
                self._lost = not self._resume()
                continue
            with self._changed:
                event = self._exchange.receive(reply)
                self._changed.notify_all()
            if event is not None and not (isinstance(event, Done) and self._failure):
                return event
        return None if self._closed else self._exchange.leftover()

    def _error(self) -> ForetellError:
        call = self._call
        return self._exchange.explain(
            to_error(call.code(), call.details(), call.trailing_metadata(), self._link.address)
        )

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

    def _requests(self, opening: object, attempt: int) -> Iterator[object]:
        yield opening
        exchange = self._exchange
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(
                        lambda: self._ended or attempt != self._attempt or exchange.sendable
                    )
                    if self._ended or attempt != self._attempt or not exchange.ready:
                        return
                    taken = exchange.take()
                    self._changed.notify_all()
                yield exchange.encode(taken)
        except Exception as error:  # gRPC would log it, and report only that the call was cancelled.
            self._fail(error)


class EagerStream(RemoteStream[EventT]):
    """Receives on a thread of its own, so that sending never waits for the caller to read."""

    def __init__(self, link: Link, exchange: EagerExchange[EventT], inputs: Iterable[object]) -> None:
        super().__init__(link, exchange, inputs)
        self._unread = exchange.unread
        self._received = False
        threading.Thread(target=self._receive, name="foretell-replies", daemon=True).start()

    def _receive(self) -> None:
        try:
            super()._next_event()
        except Exception as error:
            self._failure = self._failure or error
            self._call.cancel()
            self._end()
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
