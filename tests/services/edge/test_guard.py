"""The HTTP port's checks, around an application that only reads."""

import asyncio

import pytest
from starlette.exceptions import HTTPException

from foretell import IdleError, InputError, OverloadedError
from foretell.services.adapters.transport import loads
from foretell.services.config import Access, Limits, ServerOptions
from foretell.services.edge.guard import Guard

MIB = 1 << 20
OPTIONS = ServerOptions(
    limits=Limits(message_bytes=MIB, upload_bytes=4 * MIB, http_requests=12, idle_seconds=0.1),
    access=Access(origins=("https://friend.example",)),
)


async def reader(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    await scope.get("hold", asyncio.sleep)(0)
    await send({"type": "http.response.start", "status": 200})


async def status(guard, path="/act", kind="http", pieces=(b"",), **headers):
    hold, sent, left = headers.pop("hold", asyncio.sleep), [], list(pieces)

    async def receive():
        if not left:
            await asyncio.Event().wait()
        return {"body": left.pop(), "more_body": bool(left)}

    async def send(message):
        sent.append(message)

    headers = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    scope = {
        "type": kind,
        "scheme": "http",
        "method": "POST",
        "path": path,
        "headers": headers,
        "query_string": b"",
        "hold": hold,
    }
    await guard(scope, receive, send)
    return sent[0]["status"]


def ask(*arguments, **fields):
    return asyncio.run(status(Guard(reader, OPTIONS, ()), *arguments, **fields))


@pytest.mark.parametrize("kind", ["http", "websocket"])
@pytest.mark.parametrize(
    ("origin", "host", "expected"),
    [
        ("http://127.0.0.1:8000", "127.0.0.1:8000", 200),
        ("http://localhost:8000", "localhost:8000", 200),
        ("http://[::1]:8000", "[::1]:8000", 200),
        ("https://friend.example", "127.0.0.1:8000", 200),
        ("https://stranger.example", "127.0.0.1:8000", 403),
        ("http://127.0.0.1:3000", "127.0.0.1:8000", 403),
        ("http://stranger.example:8000", "stranger.example:8000", 403),  # a name that points here
        ("null", "127.0.0.1:8000", 403),
    ],
)
def test_only_the_servers_own_pages_and_listed_ones_may_call(kind, origin, host, expected):
    assert ask(kind=kind, origin=origin, host=host) == expected


def test_the_page_is_refused_under_a_name_that_its_calls_would_be():
    assert [ask("/", host=host) for host in ("127.0.0.1:8000", "stranger.example:8000")] == [200, 403]


def test_a_body_is_refused_by_its_header_or_as_it_grows():
    assert ask(content_length=str(MIB + 1), pieces=()) == 413
    assert ask("/v1/audio/transcriptions", pieces=[bytes(MIB)] * 4) == 200
    with pytest.raises(HTTPException, match="413"):
        ask(pieces=[bytes(MIB), b"1"])


@pytest.mark.parametrize("kind", ["http", "websocket"])
def test_a_silent_client_is_dropped(kind):
    with pytest.raises(IdleError, match="sent nothing"):
        ask(kind=kind, pieces=())


def test_requests_and_their_bytes_are_bounded_together_and_given_back():
    async def crowd(count, piece):
        done = asyncio.Event()
        calls = [
            asyncio.create_task(status(guard, pieces=[piece], hold=lambda _: done.wait()))
            for _ in range(count)
        ]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        assert await status(guard, "/healthz") == 200
        done.set()
        return await asyncio.gather(*calls, return_exceptions=True)

    guard = Guard(reader, OPTIONS, ())
    for _ in range(2):
        assert asyncio.run(crowd(13, b"")) == [200] * 12 + [429]
        *admitted, last = asyncio.run(crowd(9, bytes(MIB)))
        assert (admitted, type(last)) == ([200] * 8, OverloadedError)


def test_json_of_countless_values_is_not_parsed():
    with pytest.raises(InputError, match="values"):
        loads(b'{"a": [' + b"[]," * 50_000 + b"0]}")
