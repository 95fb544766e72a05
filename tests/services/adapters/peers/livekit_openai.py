"""Runs LiveKit's OpenAI plug-in on 24 kHz samples, whole and then streamed, and has it speak."""

import asyncio
import json
import sys
from pathlib import Path

from livekit import rtc
from livekit.agents.utils import http_context
from livekit.plugins import openai


async def transcribe_live(frame, **address):
    """Given an address, it first waits for that server to turn it away."""
    recognizer, errors, events = openai.STT(use_realtime=True, **address), asyncio.Queue(), []
    recognizer.on("error", errors.put_nowait)
    async with recognizer.stream() as stream:
        if address:
            assert (await errors.get()).recoverable
        stream.push_frame(frame)
        async for event in stream:
            events.append(event.type.value)
            if events[-1] == "final_transcript":
                await recognizer.aclose()
                return {"events": events, "text": event.alternatives[0].text}
    raise AssertionError(events)


async def main(path, reply, busy_url):
    data = Path(path).read_bytes()
    frame = rtc.AudioFrame(data, 24000, 1, len(data) // 2)
    async with http_context.open():
        found = {
            "whole": (await openai.STT().recognize(frame)).alternatives[0].text,
            "live": await transcribe_live(frame),
            "reconnected": await transcribe_live(frame, base_url=busy_url),
            "seconds": (await openai.TTS().synthesize(reply).collect()).duration,
        }
    print(json.dumps(found))


asyncio.run(main(*sys.argv[1:]))
