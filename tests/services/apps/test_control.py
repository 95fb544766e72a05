"""Robot actions over gRPC, with a real server and a tiny random policy."""

import asyncio
import dataclasses
import math
import queue
from itertools import islice

import grpc
import numpy as np
import pytest

from benchmarks.serving.inputs import metric
from foretell import (
    AsyncClient,
    Client,
    Controller,
    ControlLoop,
    ControlOptions,
    InputError,
    OptionError,
    RawFrame,
)
from foretell.api.modalities import VLA
from foretell.api.v1 import control_pb2 as pb
from foretell.api.v1.control_pb2_grpc import ControlServiceStub
from foretell.api.wire import OPEN_KEY
from foretell.media.wire import encode_observation
from tests.answers import encoded
from tests.services.harness import eventually, open_and_abandon, policy_model
from tests.tiny_policy import observation

SHORT = ControlOptions(horizon=1)


@pytest.fixture
def client(server):
    with Client(server.grpc_address) as client:
        yield client


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield ControlServiceStub(channel)


@pytest.fixture(scope="module")
def local(pytestconfig):
    with Controller(dataclasses.replace(policy_model(pytestconfig), threads=None)) as controller:
        yield controller


def results(chunks):
    """Without what depends on timing."""
    return [{**vars(chunk), "stats": (chunk.stats.tokens, chunk.stats.lossy)} for chunk in chunks]


def in_turn(policy, observations, options):
    requests = queue.SimpleQueue()
    with policy.control(iter(requests.get, None), options) as chunks:
        replies = [requests.put(item) or next(chunks) for item in observations]
        requests.put(None)
        assert list(chunks) == []
    return replies


def test_a_stream_gives_the_in_process_chunks_of_every_status(client, local, tmp_path):
    pixels = observation(1).images["front"]
    changes = [
        {},
        {"images": {"front": encoded(pixels), "unused": pixels}, "scheduled": [[0.1, 0.2, 0.3, 1]]},
        {"deadline": 1e-9},
        {"state": [0.0]},
        {"images": {"front": b"not a picture"}},
        {"images": {"front": tmp_path / "absent"}},
        {"images": {"front": RawFrame(pixels[..., ::-1].tobytes(), 96, 96, "bgr")}, "deadline": 1000},
    ]
    observations = [observation(episode=2**40, step=step, **change) for step, change in enumerate(changes)]
    options = ControlOptions(horizon=3, crop=0.9, max_change=(0.1,), gripper_values=(0.3, -0.3))
    chunks = in_turn(client, observations, options)
    assert results(chunks) == results(in_turn(local, observations, options))
    statuses = ["complete", "complete", "expired", "refused", "refused", "refused", "complete"]
    assert [(c.episode, c.step, c.status) for c in chunks] == [(2**40, *pair) for pair in enumerate(statuses)]


def test_act_and_the_async_client_give_the_in_process_chunk(server, client, local):
    seen = observation(step=3)

    async def ask():
        async with AsyncClient(server.grpc_address) as client, client.control([seen]) as chunks:
            return [await client.act(seen), *[chunk async for chunk in chunks]]

    assert results([client.act(seen), *asyncio.run(ask())]) == results([local.act(seen)]) * 3


def test_a_flood_gets_one_chunk_for_each_observation_and_the_last_is_answered(client, stub):
    flood = [observation(step=step) for step in range(100)]
    config = pb.ControlRequest(config={"options": {"horizon": 1}})
    replies = [reply.chunk for reply in stub.Control(iter([config, *map(encode_observation, flood)]))]
    for chunks, complete, replaced in [
        (list(client.control(flood, SHORT)), "complete", "replaced"),
        (replies, pb.CHUNK_STATUS_COMPLETE, pb.CHUNK_STATUS_REPLACED),
    ]:
        assert sorted(chunk.step for chunk in chunks) == list(range(100))
        assert {chunk.status for chunk in chunks} <= {complete, replaced}
        assert (chunks[-1].step, chunks[-1].status) == (99, complete)


def test_bad_requests_raise_what_they_do_in_process(client, local):
    for kind, ask in [
        (OptionError, lambda policy: policy.control([], ControlOptions(norm_key="bridge_orig"))),
        (OptionError, lambda policy: policy.act(observation(), ControlOptions(horizon=9))),
        (InputError, lambda policy: policy.act(observation(state=[0.0]))),
        (InputError, lambda policy: policy.act(observation(images={"front": np.zeros(3)}))),
        (InputError, lambda policy: policy.act("a frame")),
    ]:
        messages = set()
        for policy in (client, local):
            with pytest.raises(kind) as raised:
                ask(policy)
            messages.add(str(raised.value))
        assert len(messages) == 1


@pytest.mark.parametrize(
    "fault",
    [
        {"state": [math.nan]},
        {"scheduled": [{"values": [0]}, {}]},
        {"images": {"front": {"raw": {"data": b"ab", "width": 1, "height": 1}}}},
        {"deadline": 0},
    ],
)
def test_a_malformed_observation_is_refused_by_field_in_a_stream_and_invalid_in_act(stub, fault):
    bad = pb.Observation(**{"images": {"front": {}}, "episode": 4, "step": 7, **fault})
    requests = [pb.ControlRequest(config={}), pb.ControlRequest(observation=bad)]
    call = stub.Control(iter([*requests, encode_observation(observation())]))
    refused, good = (reply.chunk for reply in call)
    assert (refused.episode, refused.step, refused.status) == (4, 7, pb.CHUNK_STATUS_REFUSED)
    assert refused.error.startswith(*fault)
    assert (good.status, OPEN_KEY in dict(call.initial_metadata())) == (pb.CHUNK_STATUS_COMPLETE, True)
    with pytest.raises(grpc.RpcError) as raised:
        stub.Act(pb.ActRequest(observation=bad))
    assert (raised.value.code(), raised.value.details()) == (grpc.StatusCode.INVALID_ARGUMENT, refused.error)


@pytest.mark.parametrize("requests", [[], [{"observation": {}}], [{"config": {}}] * 2])
def test_a_malformed_stream_is_an_invalid_argument(stub, requests):
    with pytest.raises(grpc.RpcError) as raised:
        list(stub.Control(pb.ControlRequest(**request) for request in requests))
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_a_loop_takes_the_actions_that_it_does_in_process(client, local):
    def actions(policy):
        with ControlLoop(policy, observation, None) as loop:
            return [tick.action for tick in islice(loop, 10)]

    assert None not in (served := actions(client))
    assert served == actions(local)


def test_idle_streams_hold_no_share_and_abandoned_ones_end(server, client):
    open_and_abandon(client.control, VLA.max_calls + 1)
    eventually(lambda: metric(server, "streams")["vla"] == 0)
