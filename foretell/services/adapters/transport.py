"""Replies and WebSockets whose work stops when the client goes away."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from foretell.api.errors import ForetellError, InputError, UnavailableError
from foretell.services.adapters.errors import FieldError, describe

JSON, EVENTS = "application/json", "text/event-stream"
MAX_VALUES = 50_000
"""In a JSON text, by its commas and brackets. Three bytes can stand for a list, which takes 60."""

_POLICY, _FAULT, _LATER = 1008, 1011, 1013  # WebSocket close codes
_MAX_REASON_BYTES = 123


def loads(text: str | bytes, **options: Any) -> dict[str, Any]:
    marks: Any = ",[{" if isinstance(text, str) else b",[{"
    if sum(map(text.count, marks)) > MAX_VALUES:
        raise InputError(f"the request has over {MAX_VALUES} values")
    try:
        value = json.loads(text, **options)
    except InputError:
        raise
    except (ValueError, RecursionError):
        raise InputError("the request is not valid JSON") from None
    if not isinstance(value, dict):
        raise InputError("the request must be a JSON object")
    return value


async def uploaded(request: Request, **limits: int) -> tuple[FormData, UploadFile]:
    """A multipart form, and its `file`, which the caller closes. `limits` are those of `Request.form`."""
    try:
        form = await request.form(max_files=1, **limits)
    except OSError as error:
        raise UnavailableError(f"the server cannot store the upload: {error.strerror}") from None
    if not isinstance(upload := form.get("file"), UploadFile):
        raise FieldError("file", "send the audio as a file in a multipart form")
    return form, upload


def event(fields: dict[str, Any]) -> str:
    """One server-sent event. JSON holds no line break, so no text can end it early."""
    return f"data: {json.dumps(fields)}\n\n"


async def first_to_end(*works: Coroutine[Any, Any, object] | Awaitable[object]) -> None:
    """Run them until one returns or raises, and stop the others."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


class Reply(Response):
    """A body in parts. The status waits for the first, so that an error before it gets its own.

    A later error is one more server-sent event. Any other body is left unfinished, which clients report.
    """

    def __init__(self, parts: AsyncGenerator[str | bytes, None], media_type: str) -> None:
        self._parts, self.media_type, self.background = parts, media_type, None
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async with contextlib.aclosing(self._parts):
            await first_to_end(self._send(send), gone())

    async def _send(self, send: Send) -> None:
        async def write(part: str | bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": self.render(part), "more_body": more})

        first = await anext(self._parts, b"")
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await write(first)
        try:
            async for part in self._parts:
                await write(part)
        except ForetellError as error:
            if self.media_type != EVENTS:
                return
            await write(event({"type": "error", "error": describe(error)[1]}))
        await write(b"", more=False)


async def receive(socket: WebSocket) -> str | bytes:
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect(message["code"])
    data: str | bytes = message["bytes"] if message.get("text") is None else message["text"]
    return data


@contextlib.asynccontextmanager
async def accepted(
    socket: WebSocket, report: Callable[[dict[str, Any]], Awaitable[None]], code: int | None = None
) -> AsyncIterator[None]:
    """An error is given to `report`, and then closes the socket: with `code`, or else by its kind."""
    offered = socket.scope["subprotocols"]
    await socket.accept(next((name for name in ("realtime", "foretell") if name in offered), None))
    with contextlib.suppress(WebSocketDisconnect):
        closing, reason = 1000, ""
        try:
            yield
        except ForetellError as error:
            status, fields = describe(error)
            closing = code or (_LATER if status in (429, 503) else _FAULT if status >= 500 else _POLICY)
            reason = fields["message"].encode(errors="replace")[:_MAX_REASON_BYTES].decode(errors="ignore")
            if _is_open(socket):
                await report(fields)
        if _is_open(socket):
            await socket.close(closing, reason)


def _is_open(socket: WebSocket) -> bool:
    return socket.client_state is socket.application_state is WebSocketState.CONNECTED
