"""What both clients send for a robot, to a plain gRPC server that answers when it is told to."""

import asyncio
import queue
import threading
from itertools import count
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretell import AsyncClient, Client, ControlOptions, ForetellError, InputError, Observation
from foretell.api.v1 import control_pb2 as pb
from foretell.api.v1 import control_pb2_grpc
from foretell.api.wire import MAX_MESSAGE_BYTES, OPEN_KEY
from foretell.client import protocols
from tests.client.conftest import serve
from tests.client.test_vision import call_async, call_blocking
from tests.speech import wait_until


class Policy(control_pb2_grpc.ControlServiceServicer):
    def __init__(self):
        self.seen, self.ended = queue.SimpleQueue(), threading.Event()
        self.answering = threading.Event()
        self.status = pb.CHUNK_STATUS_COMPLETE

    def Control(self, requests, context):
        context.add_callback(self.ended.set)
        next(requests)
        context.send_initial_metadata(((OPEN_KEY, "1"),))
        for request in requests:
            self.seen.put(request.observation)
            self.answering.wait(60)
            if request.observation.instruction == "die":
                context.abort(grpc.StatusCode.UNAVAILABLE, "gone")
            yield pb.ControlResponse(chunk={"step": request.observation.step, "status": self.status})


@pytest.fixture
def policy():
    yield from serve(Policy(), control_pb2_grpc.add_ControlServiceServicer_to_server)


@pytest.fixture(params=[call_blocking, call_async])
def run(request, policy):
    yield lambda observations, **into: outcomes(
        request.param(policy.address, "control", observations, **into)
    )
    policy.answering.set()


def at(step, picture=b"x", instruction="go", **fields):
    return Observation({"front": picture}, instruction, step=step, **fields)


def outcomes(chunks):
    return [(chunk.step, chunk.status) for chunk in chunks]


def test_only_the_newest_follows_a_chunk_and_each_replaced_one_is_told(run, policy):
    def observations():
        yield from map(at, range(600))
        policy.answering.set()
        assert [policy.seen.get(timeout=60).step for _ in range(2)] == [0, 599]

    replaced = [(step, "replaced") for step in range(1, 599)]
    assert run(observations()) == [*replaced, (0, "complete"), (599, "complete")]


@pytest.mark.parametrize(("waited", "left"), [(2, 3), (7, 1e-9)])
def test_a_deadline_counts_the_wait_in_the_client(run, policy, monkeypatch, waited, left):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(protocols, "time", clock)

    def observations():
        yield from (at(0), at(1, deadline=5))
        clock.monotonic = lambda: waited
        policy.answering.set()

    run(observations())
    assert (policy.seen.get().HasField("deadline"), policy.seen.get().deadline) == (False, left)


def test_observations_leave_while_nobody_reads_and_closing_ends_the_call(policy):
    policy.answering.set()
    requests = queue.SimpleQueue()

    def send():
        assert [requests.put(at(step)) or policy.seen.get(timeout=60).step for step in range(3)] == [0, 1, 2]

    with Client(policy.address) as client:
        with client.control(iter(requests.get, None)) as chunks:
            send()
        assert (list(chunks), policy.ended.wait(60)) == ([], True)
    requests.put(None)
    requests = queue.SimpleQueue()

    async def main():
        async with AsyncClient(policy.address) as client:
            async with client.control(iter(requests.get, None)) as chunks:
                await asyncio.to_thread(send)
                assert [(await anext(chunks)).step for _ in range(3)] == [0, 1, 2]
                waiting = asyncio.ensure_future(anext(chunks, None))
                await asyncio.sleep(0)
            assert await waiting is None

    asyncio.run(main())
    requests.put(None)


@pytest.mark.parametrize(
    ("picture", "cause"),
    [(np.zeros(3), "images['front']: an array"), (bytes(MAX_MESSAGE_BYTES), "observation is too large")],
    ids=["array", "size"],
)
def test_a_picture_that_cannot_be_sent_is_refused_and_the_stream_goes_on(run, policy, picture, cause):
    policy.answering.set()
    assert run([at(1, picture), at(2)], into=(chunks := [])) == [(1, "refused"), (2, "complete")]
    assert cause in chunks[0].error


def test_a_fault_comes_after_the_chunks_before_it(run, policy):
    policy.answering.set()
    with pytest.raises(InputError, match="not str"):
        run([at(1), "a frame"], into=(chunks := []))
    assert outcomes(chunks) == [(1, "complete")]


def test_a_lost_server_is_told_and_the_next_observation_is_answered(run, policy):
    def observations():
        for step in count():
            yield at(step, instruction="die" if step == 1 else "go")
            wait_until(lambda step=step: len(chunks) > step)
            if step > 1 and chunks[-1].status == "complete":
                return

    policy.answering.set()
    first, *lost, last = run(observations(), into=(chunks := []))
    assert (first[1], {status for _, status in lost}, last[1]) == ("complete", {"lost"}, "complete")
    assert "gone" in chunks[1].error
    assert [policy.seen.get().step for _ in range(3)] == [0, 1, last[0]]  # none is sent twice, or late


def test_a_reply_that_cannot_be_understood_ends_the_stream(run, policy):
    policy.answering.set()
    policy.status = 99
    with pytest.raises(ForetellError, match="status number 99"):
        run([at(1)])


@given(st.lists(st.sampled_from(["observe", "send", "reply", "break", "resume"]), max_size=30))
def test_whatever_happens_every_observation_gets_one_chunk(steps):
    protocol, sent, made = protocols.ControlProtocol(ControlOptions()), [], 0
    for step in [*steps, "break"]:
        if step == "observe":
            protocol.enqueue(*protocol.split(at(made)))
            made += 1
        elif step == "send" and protocol.can_send:
            sent.append(protocol.dequeue().observation.step)
            assert len(sent) == 1
        elif step == "reply" and sent:
            reply = pb.ControlResponse(chunk={"step": sent.pop(), "status": "CHUNK_STATUS_COMPLETE"})
            protocol.events.append(protocol.receive(reply))
        elif step == "break":
            sent = []
            protocol.on_disconnect("gone")
        elif step == "resume" and protocol.reconnecting:
            protocol.on_reconnect()
    assert sorted(chunk.step for chunk in protocol.events) == [*range(made)]
