import asyncio
import contextlib

import pytest
from starlette.websockets import WebSocket, WebSocketDisconnect

from foretell.services.page import sockets


def serve(work):
    """On a socket whose page has gone by the time of its first message."""

    async def receive():
        return {"type": "websocket.connect"}

    async def send(message):
        if message["type"] == "websocket.send":
            raise ConnectionResetError

    socket = WebSocket({"type": "websocket", "subprotocols": []}, receive, send)
    asyncio.run(sockets.serve(socket, work(socket)))


def test_a_page_that_has_gone_is_no_error_for_the_second_sender_but_a_fault_still_is():
    async def send_twice(socket):
        with contextlib.suppress(WebSocketDisconnect):
            await socket.send_json({"type": "heartbeat"})
        await socket.send_json({"type": "ready"})

    async def fail(socket):
        raise RuntimeError("a fault")

    serve(send_twice)
    with pytest.raises(RuntimeError, match="a fault"):
        serve(fail)
