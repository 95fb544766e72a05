"""Speech generation over gRPC, with a real server and a tiny random voice."""

import asyncio
import queue

import grpc
import numpy as np
import pytest

from foretell import (
    AsyncClient,
    Client,
    Flush,
    InputError,
    Interrupt,
    Interrupted,
    Speaker,
    SpeakOptions,
    Spoken,
)
from foretell.api.v1 import voice_pb2 as pb
from foretell.api.v1.voice_pb2_grpc import VoiceServiceStub
from tests.services.harness import voice_model
from tests.tiny_speech import barge_in, outcomes, sound

PIECES = ["The do", "or is open. The zebra. Se", "ven", Flush(), "Open"]
OPTIONS = SpeakOptions(accept="exact", temperature=1.2, seed=7, voice="nova", speed=1.5, sample_rate=16000)
CONFIG = pb.SpeakRequest(config=pb.SpeakConfig())


@pytest.fixture
def client(server):
    with Client(server.grpc_address) as client:
        yield client


def test_both_clients_get_what_the_pipeline_gives(client, server, pytestconfig):
    async def asynchronously():
        async with AsyncClient(server.grpc_address) as other, other.speak(PIECES, OPTIONS) as events:
            return [event async for event in events]

    with Speaker(voice_model(pytestconfig)) as speaker:
        expected = list(speaker.speak(PIECES, OPTIONS))
    assert [status for _, status in outcomes(expected)] == ["complete", "refused", "complete", "complete"]
    for events in (list(client.speak(PIECES, OPTIONS)), asyncio.run(asynchronously())):
        assert outcomes(events) == outcomes(expected)
        assert np.array_equal(sound(events), sound(expected))
        assert events[-1].stats.tokens == expected[-1].stats.tokens > 0


def test_sound_comes_while_the_input_is_open_and_can_be_interrupted(client):
    inputs = queue.SimpleQueue()
    with client.speak(iter(inputs.get, None)) as events:
        inputs.put("Open. The")
        assert next(event for event in events if isinstance(event, Spoken)).status == "complete"
        inputs.put(Interrupt())
        assert (outcomes([next(events)]), next(events)) == ([("The", "interrupted")], Interrupted())
        inputs.put(None)
        assert not list(events)


def test_a_telephone_s_caller_interrupts_and_learns_what_was_heard(client):
    audio, *_, reply = barge_in(client, "Open. The door.", 60, sentences=2, encoding="mulaw")
    assert (audio.encoding, audio.sample_rate, reply) == ("mulaw", 8000, Interrupted("Open. The door."))
    assert barge_in(client, "Open.", 0)[-1] == Interrupted("")


@pytest.mark.parametrize(("text", "message"), [("", "no text"), ([1], "not int")])
def test_bad_input_raises_as_in_process(client, text, message):
    with pytest.raises(InputError, match=message):
        list(client.speak(text))


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ([pb.SpeakRequest(text="Open")], "first message"),
        ([CONFIG, CONFIG], "after its config"),
        ([CONFIG], "no text"),
        ([pb.SpeakRequest(config=pb.SpeakConfig(options=pb.SpeakOptions(accept="all")))], "accept must be"),
    ],
)
def test_a_stock_client_is_told_what_is_wrong(server, requests, message):
    with grpc.insecure_channel(server.grpc_address) as channel, pytest.raises(grpc.RpcError) as raised:
        list(VoiceServiceStub(channel).Speak(iter(requests)))
    assert (raised.value.code(), message in raised.value.details()) == (
        grpc.StatusCode.INVALID_ARGUMENT,
        True,
    )
