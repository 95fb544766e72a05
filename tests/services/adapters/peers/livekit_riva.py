"""Sends raw 16 kHz samples through LiveKit's Riva plug-in, and prints its events."""

import asyncio
import json
import sys
from pathlib import Path

from livekit import rtc
from livekit.plugins import nvidia


async def main(address, path):
    stream, audio = nvidia.STT(server=address, use_ssl=False).stream(), Path(path).read_bytes()
    for at in range(0, len(audio), 3200):
        frame = audio[at : at + 3200]
        stream.push_frame(rtc.AudioFrame(frame, 16000, 1, len(frame) // 2))
    stream.end_input()
    events = [[event.type.value, *(a.text for a in event.alternatives)] async for event in stream]
    await stream.aclose()
    print(json.dumps(events))


asyncio.run(main(*sys.argv[1:]))
