"""A voice agent that can be interrupted: python examples/agent.py [HOST:PORT [URL [MODEL]]].

URL and MODEL name any OpenAI-compatible language model. Wear headphones, or it will hear itself.
"""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator

import openai
import sounddevice

import foretell

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
url = sys.argv[2] if len(sys.argv) > 2 else "http://127.0.0.1:11434/v1"
model = sys.argv[3] if len(sys.argv) > 3 else "llama3.2"

RATE, BLOCK = 24_000, 480  # samples a second, and in 20 ms
history = [{"role": "system", "content": "You are a voice assistant. Answer in a few short sentences."}]
llm = openai.AsyncOpenAI(base_url=url, api_key=os.environ.get("LLM_API_KEY", "none"))


async def microphone() -> AsyncIterator[bytes]:
    with sounddevice.RawInputStream(RATE, channels=1, dtype="int16") as device:
        while data := bytes((await asyncio.to_thread(device.read, BLOCK))[0]):
            yield data


class Reply:
    """One answer: the model's text goes to Foretell as it is written, and the sound to the loudspeaker."""

    def __init__(self, client: foretell.AsyncClient, tasks: asyncio.TaskGroup) -> None:
        self._inputs = asyncio.Queue[foretell.SpeakInput]()
        self._played, self._stopped = 0.0, False
        self._writing, self._playing = tasks.create_task(self._write()), tasks.create_task(self._play(client))

    async def stop(self) -> str:
        """Stop talking, and return the words that the listener has heard."""
        self._stopped = True
        self._writing.cancel()
        self._inputs.put_nowait(foretell.Interrupt(self._played))
        return await self._playing

    async def _write(self) -> None:
        async with await llm.chat.completions.create(model=model, messages=history, stream=True) as chunks:
            async for chunk in chunks:
                if chunk.choices and chunk.choices[0].delta.content:
                    self._inputs.put_nowait(chunk.choices[0].delta.content)
        self._inputs.put_nowait(foretell.Flush())

    async def _text(self) -> AsyncIterator[foretell.SpeakInput]:
        while True:  # The stream stays open, since it can be interrupted until all of it has been played.
            yield await self._inputs.get()

    async def _play(self, client: foretell.AsyncClient) -> str:
        said, options = [], foretell.SpeakOptions(encoding="s16le", sample_rate=RATE)
        device = sounddevice.RawOutputStream(RATE, channels=1, dtype="int16", latency="low")
        with device, contextlib.suppress(foretell.IdleError):  # Nobody has spoken for ten minutes.
            async with client.speak(self._text(), options) as events:
                async for event in events:
                    if isinstance(event, foretell.Interrupted):
                        return event.heard or ""
                    if isinstance(event, foretell.Spoken):
                        said.append(event.text)
                        continue
                    for at in range(0, len(event.pcm), 2 * BLOCK):
                        if not self._stopped:
                            self._played += len(block := event.pcm[at : at + 2 * BLOCK]) / 2 / RATE
                            await asyncio.to_thread(device.write, block)
        return " ".join(said)


def remember(role: str, text: str) -> None:
    if not text:
        return
    print(f"{role}: {text}", flush=True)
    if history[-1]["role"] == role:  # Some models insist that the roles take turns.
        history[-1]["content"] += f" {text}"
    else:
        history.append({"role": role, "content": text})


async def main() -> None:
    audio_format = foretell.AudioFormat(encoding="s16le", sample_rate=RATE)
    options, reply = foretell.TranscribeOptions(speech_events=True, semantic_endpoint=True), None
    async with foretell.AsyncClient(address) as client, llm, asyncio.TaskGroup() as tasks:
        async for event in client.stream(microphone(), audio_format, options):
            if isinstance(event, foretell.SpeechStarted | foretell.Done) and reply is not None:
                remember("assistant", await reply.stop())
                reply = None
            elif isinstance(event, foretell.Final):
                remember("user", event.text)
                if history[-1]["role"] == "user":  # An empty final was only a noise.
                    reply = Reply(client, tasks)


with contextlib.suppress(KeyboardInterrupt):
    asyncio.run(main())
