"""Many streams through one front door, which has a core to itself. The replica is a stand-in."""

import asyncio
import contextlib
import os
import time
from unittest import mock

import grpc
import numpy as np
import psutil

from benchmarks.serving import inputs, stand_in
from foretell.api.v1 import speech_pb2 as pb
from foretell.api.v1.speech_pb2_grpc import SpeechServiceStub
from foretell.services import processes
from foretell.services.config import Scaling, ServerOptions
from foretell.services.launcher import launch

_PERIOD = 0.1
_AUDIO = pb.StreamTranscribeRequest(audio={"data": bytes(round(_PERIOD * inputs.SECOND))})


async def _stream(address: str, start: float, count: int, delays: list[float]) -> None:
    """On a connection of its own. A delay runs from when a message was due to its reply."""

    async def send() -> None:
        for number in range(1, count + 1):
            await asyncio.sleep(start + number * _PERIOD - time.monotonic())
            await call.write(_AUDIO)
        await call.done_writing()

    async with grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        call = SpeechServiceStub(channel).StreamTranscribe()
        await call.write(pb.StreamTranscribeRequest(config={}))
        sending = asyncio.create_task(send())
        async for reply in call:
            delays.append(time.monotonic() - start - reply.partial.end * _PERIOD)
        await sending


async def _load(address: str, streams: int, seconds: float, door: psutil.Process) -> None:
    start, count, delays = time.monotonic() + 1 + streams / 200, round(seconds / _PERIOD), []
    cycle = _PERIOD * stand_in.MESSAGES_A_REPLY
    running = asyncio.gather(
        *(_stream(address, start + cycle * n / streams, count, delays) for n in range(streams))
    )
    await asyncio.sleep(start + cycle - time.monotonic())
    before = inputs.processor_seconds([door])
    await asyncio.sleep(seconds - cycle)
    cores = (inputs.processor_seconds([door]) - before) / (seconds - cycle)
    await running
    assert len(delays) == streams * (count // stand_in.MESSAGES_A_REPLY)
    median, p95 = 1000 * np.percentile(delays, [50, 95])
    print(
        f"  {streams} streams: {cores:.2f} of the core; to a reply, median {median:.1f} ms, p95 {p95:.1f}",
        flush=True,
    )


def _pin(process: psutil.Process, cores: set[int]) -> None:
    for thread in process.threads():
        with contextlib.suppress(ProcessLookupError):  # the thread has ended
            os.sched_setaffinity(thread.id, cores)


def measure(levels: list[int], seconds: float) -> None:
    """Each stream sends 100 ms messages, and gets a reply to every third."""
    cores = os.sched_getaffinity(0)
    options = ServerOptions(
        applications={"stand_in": stand_in.__name__},
        scaling={"stand_in": Scaling(max_calls=1024)},
        grpc_port=0,
        http_port=0,
    )
    with mock.patch.dict(os.environ, PYTHONPATH=str(inputs.ROOT)), launch(options) as server:
        (door,) = inputs.replicas(server, "edge")
        for process in (psutil.Process(), *processes.members(server.pid)):
            _pin(process, {min(cores)} if process == door else cores - {min(cores)} or cores)

        async def run() -> None:
            for streams in levels:
                await _load(server.grpc_address, streams, seconds, door)

        try:
            asyncio.run(run())
        finally:
            _pin(psutil.Process(), cores)
