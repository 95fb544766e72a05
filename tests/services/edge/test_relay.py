"""A front door and its replicas' gRPC servers in this process, with no Ray and no model."""

import asyncio
import contextlib
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf.wrappers_pb2 import BytesValue
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from foretell import ModelOptions
from foretell.api.wire import MAX_MESSAGE_BYTES, OPEN_KEY
from foretell.services import access, hop
from foretell.services.apps import admission
from foretell.services.config import Application, Limits, Scaling, ServerOptions
from foretell.services.edge import relay
from foretell.services.edge.front_door import FrontDoor
from tests.services import echo_app
from tests.services.edge.test_front_door import echo, failure, health
from tests.services.harness import eventually, write_certificate

MAX_CALLS = 4


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **limits: stack.enter_context(running(*arguments, **limits))


@contextlib.contextmanager
def running(count=1, digests=(), **limits):
    options = ServerOptions(applications={"echo": echo_app.__name__}, limits=Limits(**limits))
    application = Application("echo", ModelOptions(), Scaling(max_calls=MAX_CALLS), options.limits, digests)
    replicas, started = [echo_app.Service(application) for _ in range(count)], queue.SimpleQueue()
    contacts, over = [replica.start("127.0.0.1") for replica in replicas], threading.Event()

    async def discover(_):
        return contacts

    async def serve():
        door = FrontDoor(options, digests, discover)
        address = await door.start("127.0.0.1:0")
        await door.pools["echo"].wait()
        started.put((door, address))
        await asyncio.to_thread(over.wait)
        await door.stop(0)

    (thread := threading.Thread(target=asyncio.run, args=(serve(),))).start()
    try:
        door, address = started.get(timeout=60)
        with grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
            yield SimpleNamespace(channel=channel, door=door, replicas=replicas, contacts=contacts)
    finally:
        over.set()
        thread.join()
        for replica in replicas:
            replica._server.stop(0).wait()


@contextlib.contextmanager
def held_open(channel, *values, method="Repeat"):
    """A call that has sent these, and a function that sends more."""
    more = queue.SimpleQueue()
    for value in values:
        more.put(value)
    call = echo(channel, iter(more.get, None), method)
    try:
        yield call, more.put
    finally:
        call.cancel()
        more.put(None)


def busy_calls(stack, channel, count):
    calls = []
    for _ in range(count):
        calls.append(stack.enter_context(held_open(channel, b"config", b"input"))[0])
        assert [next(calls[-1]).value for _ in range(2)] == [b"config", b"input"]
    return calls


def values(call):
    return [reply.value for reply in call]


def stalls(count):
    def still():
        before = count()
        time.sleep(0.5)
        return count() == before > 0

    eventually(still)
    return count()


def test_every_message_arrives_in_order_up_to_the_stated_size(start):
    channel = start().channel
    sent = [b"", *(str(n).encode() for n in range(500)), bytes(MAX_MESSAGE_BYTES - 8), b"", b"end"]
    assert values(call := echo(channel, sent)) == sent
    assert OPEN_KEY in dict(call.initial_metadata())
    once = channel.unary_unary("/test.Echo/Once", BytesValue.SerializeToString, BytesValue.FromString)
    assert once(BytesValue(value=b"a")).value == b"a"
    assert failure(echo(channel, [bytes(MAX_MESSAGE_BYTES)])).code() is StatusCode.RESOURCE_EXHAUSTED
    assert failure(echo(channel, [])).code() is StatusCode.INVALID_ARGUMENT


def test_a_client_that_does_not_read_holds_back_both_directions(start):
    def flood():
        while len(sent) < 2000:
            sent.append(1)
            yield bytes(256 << 10)

    server, sent = start(), []
    flooding, pouring = echo(server.channel, flood()), echo(server.channel, [b""], "Pour")
    assert stalls(lambda: len(sent)) < 200
    assert (poured := stalls(lambda: server.replicas[0].poured)) < 32 << 20
    assert len([next(pouring) for _ in range(200)]) << 18 > poured
    flooding.cancel()
    pouring.cancel()
    eventually(lambda: not server.replicas[0].admissions[0]._shares)


def test_calls_spread_over_the_replicas_until_all_are_full_and_cancelled_ones_make_room(start, monkeypatch):
    monkeypatch.setattr(admission, "REST_SECONDS", 600)
    server = start(2)
    for _ in range(2):
        with contextlib.ExitStack() as stack:
            busy_calls(stack, server.channel, 2)
            assert [len(replica.admissions[0].held()) for replica in server.replicas] == [1, 1]
            busy_calls(stack, server.channel, 2 * MAX_CALLS - 2)
            error = failure(echo(server.channel, [b"one too many"]))
            assert (error.code(), str(MAX_CALLS) in error.details()) == (StatusCode.RESOURCE_EXHAUSTED, True)
        eventually(lambda: [replica.room for replica in server.door.pools["echo"].ready()] == [MAX_CALLS] * 2)


def test_a_call_that_one_replica_refuses_reaches_another_whole(start):
    server = start(2)
    for full, other in (server.replicas, server.replicas[::-1]):
        full._stopping, other._stopping = True, False
        assert values(echo(server.channel, [b"a", b"b"])) == [b"a", b"b"]
    assert [replica.served for replica in server.replicas] == [1, 1]


def test_empty_and_idle_calls_keep_nobody_out_and_stay_open(start, monkeypatch):
    monkeypatch.setattr(admission, "START_SECONDS", 0.05)
    channel = start().channel
    with contextlib.ExitStack() as stack:
        empty = [stack.enter_context(held_open(channel)) for _ in range(8 * MAX_CALLS)]
        idle = [stack.enter_context(held_open(channel, b"config")) for _ in range(3 * MAX_CALLS)]
        assert {next(call).value for call, _ in idle} == {b"config"}
        assert values(echo(channel, [b"a", b"b"])) == [b"a", b"b"]
        for call, put in (empty[0], *idle):
            put(b"awake")
            assert next(call).value == b"awake"


def test_the_oldest_of_too_many_empty_calls_gives_way(start, monkeypatch):
    monkeypatch.setitem(relay._MAX_UNSTARTED, True, 1)
    server = start()
    with held_open(server.channel) as (oldest, _):
        eventually(lambda: server.door._routes["/test.Echo/Repeat"].unstarted)
        assert values(echo(server.channel, [b"a"])) == [b"a"]
        assert failure(oldest).code() is StatusCode.RESOURCE_EXHAUSTED


def test_only_the_clients_own_silence_ends_a_call(start):
    channel = start(idle_seconds=0.3).channel
    assert len(values(echo(channel, [b"1"], "Work"))) == 1
    for sent in ((), (b"config",)):
        with held_open(channel, *sent) as (call, _):
            error = failure(call)
        assert (error.code(), "sent nothing" in error.details()) == (StatusCode.DEADLINE_EXCEEDED, True)


def test_a_replicas_status_survives_a_client_that_is_still_sending(start):
    channel = start().channel
    for _ in range(20):
        error = failure(echo(channel, [b"0", b"not a number", *[b"0"] * 200], "Work"))
        assert (error.code(), "its log" in error.details()) == (StatusCode.INTERNAL, True)


def test_draining_ends_a_waiting_stream_and_new_calls_go_elsewhere(start):
    server = start(2, drain_seconds=0.1)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        (call,) = busy_calls(stack, server.channel, 1)
        drained = threads.submit(max(server.replicas, key=lambda replica: replica.served).drain)
        error = failure(call)
        assert (error.code(), "stopping" in error.details()) == (StatusCode.UNAVAILABLE, True)
        drained.result()
    assert values(echo(server.channel, [b"a"])) == [b"a"]


def test_only_health_answers_without_a_key_and_a_replica_needs_its_secret_too(start):
    key = ("authorization", "Bearer a-key-for-the-tests")
    server = start(1, (access._digest("a-key-for-the-tests"),))
    ((address, secret),) = server.contacts

    def code(channel, path, *metadata):
        call = channel.stream_stream(path)(iter([b""]), metadata=metadata)
        with contextlib.suppress(grpc.RpcError):
            list(call)
        return call.code()

    assert health(server.channel, "liveness") == "SERVING"
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        ProtoReflectionDescriptorDatabase(server.channel).get_services()
    assert code(server.channel, "/test.Echo/Once") is StatusCode.UNAUTHENTICATED
    assert code(server.channel, "/test.Echo/Once", key) is StatusCode.OK
    assert code(server.channel, hop.ABOUT_METHOD, key) is StatusCode.UNIMPLEMENTED
    with grpc.insecure_channel(address) as inner:
        for path, metadata in (
            ("/test.Echo/Once", key),
            (hop.ABOUT_METHOD, key),
            ("/test.Echo/Once", (hop.SECRET_KEY, secret)),
        ):
            assert code(inner, path, metadata) is StatusCode.UNAUTHENTICATED


def test_the_hop_uses_tls_where_ray_does(start, monkeypatch, tmp_path):
    certificate, key = write_certificate(tmp_path)
    for name, value in {"CA_CERT": certificate, "SERVER_CERT": certificate, "SERVER_KEY": key}.items():
        monkeypatch.setenv(f"RAY_TLS_{name}", str(value))
    monkeypatch.setenv("RAY_USE_TLS", "1")
    server = start()
    assert values(echo(server.channel, [b"a"])) == [b"a"]
    with grpc.insecure_channel(server.contacts[0][0]) as plain:
        assert failure(echo(plain, [b"a"])).code() is StatusCode.UNAVAILABLE
