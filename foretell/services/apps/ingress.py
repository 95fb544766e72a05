"""The replica's end of the tunnel: keys, admission, draining, and a thread for each call."""

import asyncio
import logging
import os
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Any

from grpc import StatusCode

from foretell.api.errors import ForetellError, OverloadedError, UnavailableError
from foretell.api.status import Status
from foretell.services import access
from foretell.services.apps.call import Call
from foretell.services.config import Application
from foretell.services.runtime import patches
from foretell.services.tunnel import ID_KEY, KEY_KEY, METHOD_KEY, PROBE, About, Replies

if TYPE_CHECKING:
    from foretell.decoding.gauge import Gauge

logger = logging.getLogger(__name__)

_OK = Status(StatusCode.OK, "")
_STOPPING = "this replica is stopping; try again, or resume from the last final"

Handler = Callable[[Call], None]


class Ingress:
    """Base of every application's ingress deployment. Serve finds the public methods by name."""

    def __init__(
        self,
        application: Application,
        handlers: Mapping[str, Handler],
        describe: Callable[[], About],
        gauge: "Gauge",
    ) -> None:
        """`handlers` are keyed by method path, such as `/foretell.v1.SpeechService/Transcribe`."""
        assert application.scaling.max_calls is not None
        self._application, self._max_calls = application, application.scaling.max_calls
        self._handlers, self._describe, self._gauge = handlers, describe, gauge
        self._calls: set[Call] = set()
        self._draining = False
        patches.before_shutdown(self._drain)

    async def Carry(self, batches: AsyncIterator[bytes], grpc_context: Any) -> AsyncIterator[Replies]:
        headers = dict(grpc_context.invocation_metadata())
        if (method := headers.get(METHOD_KEY, "")) == PROBE:
            yield Replies([self._describe().pack()], status=_OK)
            return
        key = headers.get(KEY_KEY, "")
        if (refusal := self._refusal(method, key)) is not None:
            yield Replies(status=refusal)
            return
        call = Call(access.tenant_of(self._application.key_digests, key))
        self._calls.add(call)
        threading.Thread(target=self._run, args=(method, call, headers.get(ID_KEY)), daemon=True).start()
        pump = asyncio.create_task(call.pump(batches))
        try:
            replies = Replies()
            yield replies
            while replies.status is None:
                if (replies := await call.take()) != Replies():
                    replies.reports += [("queue", "", wait) for wait in self._gauge.take_waits()]
                    yield replies
        finally:
            pump.cancel()
            call.close()

    def _refusal(self, method: str, key: str) -> Status | None:
        try:
            access.check_key(self._application.key_digests, key)
            if method not in self._handlers:
                return Status(StatusCode.UNIMPLEMENTED, "the service has no such method")
            if self._draining:
                raise UnavailableError(_STOPPING)
            if len(self._calls) >= self._max_calls:
                raise OverloadedError(
                    f"the server is at its limit of {self._max_calls} calls; try again later"
                )
        except ForetellError as error:
            return Status.from_error(error)
        return None

    def _run(self, method: str, call: Call, request_id: str | None) -> None:
        status = _OK
        try:
            self._handlers[method](call)
        except Exception as error:
            if not isinstance(error, ForetellError):
                logger.exception("Call %s to %s failed", request_id, method)
            status = Status.from_error(error)
        finally:
            # A slot is free only once its work has stopped, however early its client left.
            self._calls.discard(call)
        call.finish(status)

    def _drain(self) -> None:
        def end() -> None:
            for call in list(self._calls):
                call.end_input(UnavailableError(_STOPPING))

        self._draining = True
        asyncio.get_running_loop().call_later(self._application.limits.drain_seconds, end)

    def _occupancy(self) -> float:
        return len(self._calls) / self._max_calls

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """The replicas that this one's load would fill to the target. A full one counts as busy."""
        return {
            "demand": max(self._gauge.take_load(), self._occupancy()) / self._application.scaling.target_load
        }

    async def check_health(self) -> None:
        """A thread cannot be stopped, so a stalled process exits. Serve replaces it, and streams resume."""
        if (seconds := self._gauge.stalled_seconds) > self._application.limits.stall_seconds:
            logger.error(
                "%s has been in one step for %.0f s, and is replaced", self._application.name, seconds
            )
            os._exit(1)
