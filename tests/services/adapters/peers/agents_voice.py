"""Runs the voice pipeline of OpenAI's Agents SDK on 24 kHz samples, streamed and then whole."""

import asyncio
import json
import sys

import numpy as np
from agents import set_tracing_disabled
from agents.voice import AudioInput, StreamedAudioInput, VoicePipeline, VoicePipelineConfig, VoiceWorkflowBase


class Workflow(VoiceWorkflowBase):
    """Gives the same reply to each turn."""

    def __init__(self, reply):
        self.reply, self.heard = reply, []

    async def run(self, transcription):
        self.heard.append(transcription)
        yield self.reply


async def run(audio, reply, **models):
    workflow, config = Workflow(reply), VoicePipelineConfig(tracing_disabled=True)
    result = await VoicePipeline(workflow=workflow, config=config, **models).run(audio)
    events = [event async for event in result.stream()]
    sound = [event.data for event in events if event.type == "voice_stream_event_audio"]
    return {"heard": workflow.heard, "seconds": sum(map(len, sound)) / 24000 / len(workflow.heard)}


async def main(path, reply):
    set_tracing_disabled(True)
    samples, streamed = np.fromfile(path, "<i2"), StreamedAudioInput()
    for piece in (*np.array_split(samples, 40), None):
        await streamed.add_audio(piece)
    # The default voice speaks over Realtime, and the older one over `/audio/speech`.
    older = await run(AudioInput(samples), reply, tts_model="gpt-4o-mini-tts")
    print(json.dumps([await run(streamed, reply), older]))


asyncio.run(main(*sys.argv[1:]))
