"""The public ports of a real server that runs several applications, through stock gRPC and HTTP clients."""

import contextlib
import json
import queue
import time
import urllib.error
import urllib.request

import grpc
import pytest
from google.protobuf.wrappers_pb2 import BytesValue
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from foretell.api.v1 import speech_pb2 as pb
from foretell.api.v1.speech_pb2_grpc import SpeechServiceStub
from foretell.api.wire import MAX_MESSAGE_BYTES, OPEN_KEY
from foretell.services.edge.refusals import IN_A_ROW
from tests.services.echo_app import MAX_CALLS
from tests.services.harness import eventually
from tests.speech import SAMPLE, SENTENCES, cut, spoken

SPEECH, VISION = "foretell.v1.SpeechService", "foretell.v1.VisionService"
SERVICES = (
    SPEECH,
    VISION,
    "foretell.v1.ControlService",
    "foretell.v1.VoiceService",
    "nvidia.riva.asr.RivaSpeechRecognition",
)
WELL = dict.fromkeys(SERVICES, True)


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc_address, [("grpc.max_receive_message_length", -1)]) as channel:
        yield channel


def echo(channel, values, method="Repeat"):
    call = channel.stream_stream(f"/test.Echo/{method}", BytesValue.SerializeToString, BytesValue.FromString)
    return call((BytesValue(value=value) for value in values), timeout=120)


def failure(call):
    with pytest.raises(grpc.RpcError) as raised:
        list(call)
    assert "Traceback" not in raised.value.details()
    return raised.value


def healthz(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = opener.open(f"http://{server.http_address}/healthz")
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)["services"]


def health(channel, service):
    status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service)).status
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status)


@contextlib.contextmanager
def idle_call(channel):
    values = queue.SimpleQueue()
    call = echo(channel, iter(values.get, None))
    try:
        yield call
    finally:
        call.cancel()
        values.put(None)


def is_admitted(call):
    return OPEN_KEY in dict(call.initial_metadata())


def test_each_service_reaches_its_application_without_metadata(channel):
    stub = SpeechServiceStub(channel)
    whole = stub.Transcribe(pb.TranscribeRequest(audio=SAMPLE.read_bytes()))
    assert spoken(whole.text) == spoken(*SENTENCES)
    assert whole.language == "en"
    assert whole.stats.tokens > 0

    assert [reply.value for reply in echo(channel, [b"hello"])] == [b"hello"]

    chunks = [pb.StreamTranscribeRequest(audio={"data": data}) for data in cut(SAMPLE.read_bytes(), 4000)]
    replies = list(stub.StreamTranscribe(iter([pb.StreamTranscribeRequest(config={}), *chunks])))
    assert spoken(*(reply.final.text for reply in replies)) == spoken(*SENTENCES)
    assert replies[-1].done.duration == pytest.approx(whole.duration)


def test_batching_keeps_every_message_and_their_order(channel):
    values = [b"", *(str(n).encode() for n in range(2000)), bytes(3 << 20), b"", b"end"]
    assert [reply.value for reply in echo(channel, values)] == values


def test_the_message_limit_is_the_stated_one(channel):
    assert len(next(echo(channel, [bytes(MAX_MESSAGE_BYTES - 8)])).value) == MAX_MESSAGE_BYTES - 8
    assert failure(echo(channel, [bytes(MAX_MESSAGE_BYTES)])).code() is StatusCode.RESOURCE_EXHAUSTED


def test_a_client_that_does_not_read_is_held_back(channel):
    sent = []

    def flood():
        while len(sent) < 2000:
            sent.append(1)
            yield bytes(256 << 10)

    def stalled():
        before = len(sent)
        time.sleep(1)
        return len(sent) == before > 0

    call = echo(channel, flood())
    eventually(stalled)
    call.cancel()
    assert len(sent) < 1000


def test_replies_that_are_not_read_are_not_made(channel):
    def poured():
        return int(next(echo(channel, [], "Pour")).value)

    def stalled():
        before = poured()
        time.sleep(1)
        return poured() == before > 0

    call = echo(channel, [b""], "Pour")
    eventually(stalled)
    assert (before := poured()) < 32 << 20
    assert len([next(call) for _ in range(200)]) << 18 > before
    call.cancel()


@pytest.mark.parametrize("path", ["/no.Such/Method", f"/{SPEECH}/Nothing", "/foretell.internal.Tunnel/Carry"])
def test_unknown_methods_are_unimplemented(channel, path):
    assert failure(channel.stream_stream(path)(iter([b""]))).code() is StatusCode.UNIMPLEMENTED


def test_bytes_that_are_no_message_are_refused(channel):
    error = failure(channel.stream_stream(f"/{SPEECH}/StreamTranscribe")(iter([b"\xff\xff"])))
    assert error.code() is StatusCode.INVALID_ARGUMENT


def test_health_and_reflection(server, channel):
    assert healthz(server) == (200, {**WELL, "test.Echo": True})
    assert {health(channel, name) for name in ("", *SERVICES, "test.Echo", "asr", "liveness")} == {"SERVING"}
    with pytest.raises(grpc.RpcError) as raised:
        health(channel, "no.Such")
    assert raised.value.code() is StatusCode.NOT_FOUND
    watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
    assert next(watch).status == health_pb2.HealthCheckResponse.SERVING

    database = ProtoReflectionDescriptorDatabase(channel)
    assert {*SERVICES, "grpc.health.v1.Health"} <= set(database.get_services())
    assert database.FindFileContainingSymbol(SPEECH).name == "foretell/v1/speech.proto"


def test_calls_past_the_limit_are_refused_and_cancelled_ones_free_their_slots(channel):
    def fill():
        with contextlib.ExitStack() as stack:
            if not all(is_admitted(stack.enter_context(idle_call(channel))) for _ in range(MAX_CALLS)):
                return False
            for _ in range(2 * IN_A_ROW):
                error = failure(echo(channel, [b"one too many"]))
                assert error.code() is StatusCode.RESOURCE_EXHAUSTED
                assert str(MAX_CALLS) in error.details()
            assert health(channel, "test.Echo") == "SERVING"
            return True

    eventually(fill)
    eventually(fill)


def test_a_bug_is_logged_and_not_shown(server, channel, caplog):
    error = failure(echo(channel, [b"a secret"], "Fail"))
    assert error.code() is StatusCode.INTERNAL
    assert "secret" not in error.details()
    server.poll()
    assert all(part in caplog.text for part in ("KeyError", dict(error.trailing_metadata())["x-request-id"]))
    assert "a secret" not in caplog.text


def test_a_dead_replica_is_unavailable_until_it_is_replaced(server, channel):
    with idle_call(channel) as bystander:
        assert is_admitted(bystander)
        assert failure(echo(channel, [], "Die")).code() is StatusCode.UNAVAILABLE
        assert failure(bystander).code() is StatusCode.UNAVAILABLE
    assert healthz(server) == (503, {**WELL, "test.Echo": False})
    assert health(channel, SPEECH) == health(channel, "liveness") == "SERVING"
    eventually(lambda: healthz(server)[0] == 200)
    assert [reply.value for reply in echo(channel, [b"back"])] == [b"back"]
