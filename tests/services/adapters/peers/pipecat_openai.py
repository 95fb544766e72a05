"""Runs each of Pipecat's OpenAI services in a pipeline: on one turn of 24 kHz samples, or on a text."""

import asyncio
import json
import os
import sys
from pathlib import Path

from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.frame_processor import FrameDirection
from pipecat.services.openai.stt import OpenAIRealtimeSTTService, OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.tests.utils import QueuedFrameProcessor
from pipecat.workers.runner import WorkerRunner


async def run(service, inputs, last):
    """The frames that come out, up to one of the class `last`."""
    out, seen, runner = asyncio.Queue(), [], WorkerRunner()
    source = QueuedFrameProcessor(queue=out, queue_direction=FrameDirection.UPSTREAM)
    sink = QueuedFrameProcessor(queue=out, queue_direction=FrameDirection.DOWNSTREAM, ignore_start=False)
    params = PipelineParams(audio_in_sample_rate=24000)
    worker = PipelineWorker(Pipeline([source, service, sink]), params=params, enable_rtvi=False)
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    while not isinstance(frame := await out.get(), last):
        assert not isinstance(frame, frames.ErrorFrame), frame
        seen.append(frame)
        if isinstance(frame, frames.StartFrame):
            await worker.queue_frames(inputs)
    await worker.queue_frame(frames.EndFrame())
    await running
    return [*seen, frame]


async def main(path, reply):
    data, heard = Path(path).read_bytes(), []
    url = os.environ["OPENAI_BASE_URL"].replace("http", "ws") + "/realtime"
    for service in (OpenAISTTService(), OpenAIRealtimeSTTService(api_key="none", base_url=url)):
        audio = [
            frames.InputAudioRawFrame(data[at : at + 4800], 24000, 1) for at in range(0, len(data), 4800)
        ]
        turn = [frames.VADUserStartedSpeakingFrame(), *audio, frames.VADUserStoppedSpeakingFrame()]
        heard.append((await run(service, turn, frames.TranscriptionFrame))[-1].text)
    spoken = await run(OpenAITTSService(), [frames.TTSSpeakFrame(reply)], frames.TTSStoppedFrame)
    seconds = sum(frame.num_frames for frame in spoken if isinstance(frame, frames.TTSAudioRawFrame)) / 24000
    print(json.dumps({"heard": heard, "seconds": seconds}))


asyncio.run(main(*sys.argv[1:]))
