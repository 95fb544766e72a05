"""The server's end of `static/shared/socket.js`. Every WebSocket of the page goes through it."""

import asyncio
from collections.abc import Coroutine
from dataclasses import asdict
from typing import Any

from fastapi import WebSocket
from starlette.websockets import WebSocketState

from foretell.services.adapters.transport import accepted, first_to_end

_HEARTBEAT_SECONDS = 1.0


async def serve(socket: WebSocket, work: Coroutine[Any, Any, None]) -> None:
    """Accept the socket and run `work`. Its error goes to the page as a message.

    A browser does not show a page its pings, so a heartbeat lets the page tell a stall from a silence.
    """

    async def report(error: dict[str, Any]) -> None:
        await socket.send_json({"type": "error", "error": error})

    async def beat() -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            await socket.send_json({"type": "heartbeat"})

    async with accepted(socket, report):
        try:
            await first_to_end(work, beat())
        except RuntimeError:
            # Once one of the two senders has found the page gone, Starlette raises this for the other.
            if socket.application_state is not WebSocketState.DISCONNECTED:
                raise


async def send_event(socket: WebSocket, event: Any) -> None:
    """A dataclass, with its name in lower case as `type`."""
    await socket.send_json({"type": type(event).__name__.lower(), **asdict(event)})
