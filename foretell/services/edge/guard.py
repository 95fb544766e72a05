"""What every request and WebSocket passes first: its origin, its key, and the limits on size and time."""

import asyncio
import contextlib
import ipaddress
import logging
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from urllib.parse import unquote, urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foretell.api.errors import ForetellError, IdleError, OverloadedError
from foretell.services import access
from foretell.services.adapters import errors
from foretell.services.config import ServerOptions
from foretell.services.hop import ID_KEY, request_id

logger = logging.getLogger(__name__)

_PROBES = ("/healthz", "/livez")
_PAGES = ("/", "/overlay")
_UPLOADS = ("/v1/audio/transcriptions", "/v1/audio/translations", "/captions/decode")
_PASSED = {"websocket": "/overlay", "http": "/overlay/check"}  # what an overlay's pass opens
_KEY_PROTOCOL = "openai-insecure-api-key."
_AT_ONCE = 8  # bodies of the largest size, in memory; and as many uploads, on disk


class Guard:
    def __init__(self, app: ASGIApp, options: ServerOptions, key_digests: Sequence[str]) -> None:
        self._app, self._digests = app, key_digests
        self._limits, self._origins, self._log_all = options.limits, options.access.origins, options.log_calls
        self._open, self._held = 0, Counter[bool]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] in _PROBES:
            return await self._app(scope, receive, send)
        connection = HTTPConnection(scope)
        connection.state.request_id = name = request_id(connection.headers.get(ID_KEY))
        connection.state.key, connection.state.last_sent = _key(connection), 0.0
        connection.state.limits = self._limits

        async def labelled(message: Message) -> None:
            if message["type"].endswith(("response.start", "accept")):
                message["headers"] = [*(message.get("headers") or ()), (ID_KEY.encode(), name.encode())]
                if (status := message.get("status", 101)) >= 400 or self._log_all:
                    # The route, and not the path or the query, which are the client's own text.
                    logger.info(
                        "Request %s to %s: %d", name, getattr(scope.get("route"), "path", "-"), status
                    )
            async with self._in_time("read"):
                await send(message)
            connection.state.last_sent = asyncio.get_running_loop().time()

        try:
            self._admit(connection)
        except (ForetellError, HTTPException) as error:
            return await errors.respond(error)(scope, receive, labelled)
        self._open += 1
        try:
            if scope["type"] == "http":
                await self._request(scope, receive, labelled)
            else:
                await self._socket(connection, receive, labelled)
        finally:
            self._open -= 1

    def _admit(self, connection: HTTPConnection) -> None:
        scope, origin = connection.scope, connection.headers.get("origin")
        if origin is None and scope["type"] == "http" and scope["path"] in _PAGES:
            # A page that could not work is refused itself, where its user can read why.
            origin = f"{scope['scheme']}://{connection.headers.get('host')}"
        if origin is not None and origin not in self._origins and not self._is_own(connection, origin):
            raise HTTPException(
                403, "pages of that origin may not use this server; see origins in its settings"
            )
        is_page = scope["path"] in _PAGES or scope["path"].startswith("/page/")
        if not (is_page and scope.get("method") in ("GET", "HEAD")):
            connection.state.tenant = self._authenticate(connection)
        if self._open >= (most := self._limits.http_requests):
            raise OverloadedError(f"the server is at its limit of {most} requests; try again later")
        if (length := connection.headers.get("content-length", "")).isdecimal():
            self._check_size(int(length), scope["path"] in _UPLOADS)

    def _is_own(self, connection: HTTPConnection, origin: str) -> bool:
        """Anyone can point a name of theirs at this machine, so without keys only an address is trusted."""
        if origin.partition("://")[2] != connection.headers.get("host"):
            return False
        try:
            host = urlsplit(origin).hostname or ""
            return bool(self._digests or host == "localhost" or ipaddress.ip_address(host))
        except ValueError:
            return False

    def _authenticate(self, connection: HTTPConnection) -> str:
        """The caller's tenant, from an overlay's pass or else from its key."""
        if connection.scope["path"] == _PASSED[connection.scope["type"]]:
            stream, given = (connection.query_params.get(name, "") for name in ("stream", "pass"))
            if tenant := access.tenant_of_pass(self._digests, stream, given):
                return tenant
        access.check_key(self._digests, connection.state.key)
        return access.tenant_of(self._digests, connection.state.key)

    def _check_size(self, size: int, upload: bool) -> int:
        if size > (most := self._limits.upload_bytes if upload else self._limits.message_bytes):
            raise HTTPException(413, f"the request is over the limit of {most:,} bytes")
        return most

    async def _request(self, scope: Scope, receive: Receive, send: Send) -> None:
        size, more, upload = 0, True, scope["path"] in _UPLOADS

        async def counted() -> Message:
            nonlocal size, more
            async with self._in_time("sent") if more else contextlib.nullcontext():
                message = await receive()
            more, length = message.get("more_body", False), len(message.get("body", b""))
            size += length
            self._held[upload] += length
            if self._held[upload] > _AT_ONCE * self._check_size(size, upload) and length:
                raise OverloadedError("the server holds too many large requests; try again later")
            return message

        try:
            await self._app(scope, counted, send)
        finally:
            self._held[upload] -= size

    async def _socket(self, connection: HTTPConnection, receive: Receive, send: Send) -> None:
        """An overlay only listens, and may do so for ever."""
        loop, idle = asyncio.get_running_loop(), self._limits.idle_seconds

        async def timed() -> Message:
            began = loop.time()
            while (end := max(began, connection.state.last_sent) + idle) > loop.time():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(end):
                        return await receive()
            raise IdleError(f"the client sent nothing for {idle:g} s")

        await self._app(connection.scope, receive if connection.scope["path"] == "/overlay" else timed, send)

    @contextlib.asynccontextmanager
    async def _in_time(self, verb: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._limits.idle_seconds):
                yield
        except TimeoutError:
            raise IdleError(f"the client {verb} nothing for {self._limits.idle_seconds:g} s") from None


def _key(connection: HTTPConnection) -> str:
    """A browser cannot set a WebSocket's headers, so OpenAI's clients offer the key as a subprotocol.

    A subprotocol cannot hold the `/` and `=` of Base64, so there the key may be percent-encoded.
    """
    offered = (name for name in connection.scope.get("subprotocols", ()) if name.startswith(_KEY_PROTOCOL))
    return access.key_of(connection.headers) or unquote(next(offered, "").removeprefix(_KEY_PROTOCOL))
