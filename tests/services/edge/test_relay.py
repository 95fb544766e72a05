"""The tunnel, without Serve: which messages the front door holds back, and the credit each way."""

import asyncio
import threading
from itertools import islice
from types import SimpleNamespace
from unittest import mock

import grpc
import pytest
from google.protobuf.wrappers_pb2 import BytesValue
from hypothesis import given
from hypothesis import strategies as st

from foretell import Cancel, Frame, Question
from foretell.api.status import Status
from foretell.media.wire import encode_input
from foretell.services.apps import call, vlm
from foretell.services.edge import relay
from foretell.services.tunnel import Replies, Requests


@pytest.mark.parametrize("urgent", [Question(), Cancel()])
def test_frames_wait_to_be_batched_but_questions_and_cancels_do_not(monkeypatch, urgent):
    monkeypatch.setattr(relay, "LINGER_SECONDS", 3600)
    messages = [encode_input(item).SerializeToString() for item in (Frame(b"a", 1), Frame(b"b", 2), urgent)]

    async def first_batch():
        inbound, outbound = asyncio.Queue(), asyncio.Queue()
        replies = asyncio.Queue()
        replies.put_nowait(Replies().SerializeToString())
        upstream = SimpleNamespace(write=outbound.put, read=replies.get, cancel=lambda: None)
        fields = {"attempts": 1, "idle_seconds": 3600, "request_id": "a", "tap": lambda _: None}
        patient = vlm.ROUTES[0].patient["Watch"]
        running = relay.Relay(
            SimpleNamespace(read=inbound.get), lambda: upstream, patient_field=patient, **fields
        ).run()
        task = asyncio.create_task(running)
        for message in messages:
            inbound.put_nowait(message)
            for _ in range(20):
                await asyncio.sleep(0)
        task.cancel()
        return Requests.unpack(outbound.get_nowait())

    assert asyncio.run(first_batch()) == Requests(messages)


OK, FULL = grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED
SIZES = st.lists(st.sampled_from([0, 3, 100, 700, 3000]), max_size=12)


def joined(handlers, requests, attempts):
    """The two ends of the tunnel, with a window of a few messages. Each attempt meets the next handler."""
    left, written = [*requests], []

    def dial():
        replica, batches, first = call.Call(), asyncio.Queue(), [Replies()]

        async def incoming():
            while True:
                yield await batches.get()

        async def reply():
            return (first.pop() if first else await replica.take()).SerializeToString()

        pump = asyncio.create_task(replica.pump(incoming()))
        threading.Thread(target=handlers.pop(0), args=(replica,), daemon=True).start()
        return SimpleNamespace(write=batches.put, read=reply, cancel=pump.cancel)

    async def read():
        return left.pop(0) if left else grpc.aio.EOF

    async def write(message):
        written.append(message)

    async def run():
        fields = {"patient_field": None, "idle_seconds": 60, "request_id": "a", "tap": lambda _: None}
        door = relay.Relay(SimpleNamespace(read=read, write=write), dial, attempts=attempts, **fields)
        return (await asyncio.wait_for(door.run(), 60)).code, written

    with (
        mock.patch.multiple(relay, WINDOW_BYTES=1000, BATCH_BYTES=500, _END_SECONDS=0),
        mock.patch.object(call, "WINDOW_BYTES", 1000),
    ):
        return asyncio.run(run())


def numbered(sizes):
    return [BytesValue(value=bytes([n]) * size).SerializeToString() for n, size in enumerate(sizes)]


def repeating(copies):
    def handle(call):
        for request in call.requests(BytesValue):
            for _ in range(copies):
                call.send(request)
        call.finish(Status(OK, ""))

    return handle


def refusing(reads, answers=False):
    def handle(call):
        for request in islice(call.requests(BytesValue), reads):
            if answers:
                call.send(request)
        call.finish(Status(FULL, "full"))

    return handle


@given(SIZES, st.integers(0, 4))
def test_credit_never_deadlocks_and_loses_nothing_whatever_the_sizes(sizes, copies):
    requests = numbered(sizes)
    assert joined([repeating(copies)], requests, 1) == (
        OK,
        [data for data in requests for _ in range(copies)],
    )


@given(st.lists(st.integers(0, 20), max_size=5), st.lists(st.integers(0, 6), max_size=3))
def test_a_refused_call_reaches_another_replica_whole(sizes, reads):
    requests, handlers = numbered(sizes), [*map(refusing, reads), repeating(1)]
    assert joined(handlers, requests, 3) == ((OK, requests) if len(reads) < 3 else (FULL, []))


@given(SIZES, st.integers(0, 6), st.booleans())
def test_a_call_is_never_repeated_in_part_or_after_a_reply(sizes, reads, answers):
    requests = numbered(sizes)
    result = joined([refusing(reads, answers), repeating(1)], requests, 2)
    if answers and requests[:reads]:
        assert result == (FULL, requests[:reads])
    else:
        assert result in ((OK, requests), (FULL, []))
