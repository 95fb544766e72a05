"""Realtime transcription and speech, at `/v1/realtime`."""

import asyncio
import base64
import contextlib
import secrets
from collections.abc import AsyncIterator, Iterable
from typing import Any

from fastapi import APIRouter, WebSocket

from foretell.api.errors import InputError, OptionError
from foretell.api.events import Event, Flush
from foretell.client.stream import AsyncRemoteStream
from foretell.services.adapters.errors import FieldError, describe
from foretell.services.adapters.models import models_of
from foretell.services.adapters.openai.realtime_items import Items, Message
from foretell.services.adapters.openai.realtime_settings import Output, Settings, from_beta
from foretell.services.adapters.openai.realtime_speech import is_reading, respond
from foretell.services.adapters.transport import accepted, first_to_end, loads, receive

router = APIRouter()


class _Session:
    """Settings belong to a stream, so a change of them ends one stream and starts the next."""

    def __init__(self, socket: WebSocket) -> None:
        self._socket, self._id, self._model = socket, f"sess_{secrets.token_hex(10)}", ""
        self._settings, self._items = Settings(models_of(socket).defaults("asr")), Items()
        self._audio = asyncio.Queue[bytes | Flush | None](1)
        self._streams = asyncio.Queue[AsyncRemoteStream[Event]]()
        self._stream: AsyncRemoteStream[Event] | None = None
        self._sending = asyncio.Lock()
        self._odd = b""

    async def run(self) -> None:
        models, beta = models_of(self._socket), "realtime=v1" in self._socket.headers.get("openai-beta", "")
        if "asr" in models.applications or "tts" not in models.applications:
            self._model = (await models.about("asr")).model
        try:
            await self._announce("transcription_session.created" if beta else "session.created")
            await first_to_end(self._listen(), self._relay())
        finally:
            if self._stream is not None:
                await self._stream.close()

    async def report(self, error: dict[str, Any]) -> None:
        """Close code 1013 alone says to try again: after an `error` event, LiveKit would not."""
        if error["code"] not in ("rate_limit_exceeded", "unavailable"):
            await self._send([{"type": "error", "error": error}])

    async def _send(self, messages: Iterable[Message]) -> None:
        messages = list(messages)
        async with self._sending:
            for message in messages:
                await self._socket.send_json({**message, "event_id": f"event_{secrets.token_hex(10)}"})

    async def _announce(self, kind: str) -> None:
        await self._send(
            [{"type": kind, "session": {"id": self._id, **self._settings.describe(self._model)}}]
        )

    async def _start(self, settings: Settings) -> None:
        """Bad settings raise, and leave the old stream running."""
        audio, audio_format = asyncio.Queue[bytes | Flush | None](1), settings.audio_format

        async def chunks() -> AsyncIterator[bytes | Flush]:
            while (chunk := await audio.get()) is not None:
                yield chunk

        start = round(self._items.position * audio_format.sample_rate)
        client = models_of(self._socket).client("asr", self._socket)
        stream = client.stream(chunks(), audio_format, settings.options, start_sample=start)
        await stream.__aenter__()
        old, self._stream = self._stream, stream
        if old is not None and not self._items.position:
            await old.close()  # To end it with no audio would be an error.
        if old is not None:
            await self._audio.put(None)
            await self._streams.join()
        self._audio, self._odd = audio, b""
        self._streams.put_nowait(stream)

    async def _relay(self) -> None:
        while True:
            async with await self._streams.get() as events:
                async for event in events:
                    await self._send(self._items.take(event))
            self._streams.task_done()

    async def _listen(self) -> None:
        while True:
            data, message = await receive(self._socket), {}
            try:
                await self._obey(message := loads(data))
            except (InputError, OptionError) as error:
                fields, cause = describe(error)[1], message.get("event_id")
                fields |= {"code": getattr(error, "code", fields["code"])}
                await self.report({**fields, "event_id": cause if isinstance(cause, str) else None})

    async def _obey(self, message: Message) -> None:
        match message.get("type"):
            case "session.update" | "transcription_session.update" as kind:
                old, fields = self._settings, message.get("session")
                new = old.updated(fields if kind == "session.update" else from_beta(fields))
                changed = (new.audio_format, new.options) != (old.audio_format, old.options)
                if new.output is None and (self._stream is None or changed):
                    await self._start(new)
                self._settings, self._items.detecting = new, new.detection is not None
                await self._announce(f"{kind}d")
            case "response.create" if is_reading(fields := message.get("response")):
                client, output = models_of(self._socket).client("tts", self._socket), self._settings.output
                async with contextlib.aclosing(respond(client, output or Output(), fields)) as replies:
                    async for reply in replies:
                        await self._send([reply])
            case "input_audio_buffer.append":
                await self._append(message.get("audio"))
            case "input_audio_buffer.commit":
                await self._send(self._items.commit())
                await self._audio.put(Flush())
            case "input_audio_buffer.clear":
                await self._send(self._items.clear())
                if self._items.position:
                    await self._audio.put(Flush())
            case other:
                able = "this server only transcribes, and reads text aloud verbatim"
                raise FieldError("type", f"{able}; it does not support this {other!r:.60}")

    async def _append(self, text: Any) -> None:
        try:
            data = self._odd + base64.b64decode(text, validate=True)
        except (TypeError, ValueError):
            raise FieldError("audio", "it must be base64") from None
        if self._stream is None:  # not sooner, or the usual first update would need room for two streams
            await self._start(self._settings)
        audio_format = self._settings.audio_format
        samples = len(data) // (size := audio_format.frame_bytes)
        self._odd = data[samples * size :]
        self._items.position += samples / audio_format.sample_rate
        if samples:
            await self._audio.put(data[: samples * size])


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket) -> None:
    session = _Session(socket)
    async with accepted(socket, session.report):
        await session.run()
