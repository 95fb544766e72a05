"""The public ports of a real server that runs several applications, through stock gRPC and HTTP clients."""

import contextlib
import json
import queue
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
from foretell.api.wire import OPEN_KEY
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
    (values := queue.SimpleQueue()).put(b"config")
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


@pytest.mark.parametrize(
    "path", ["/no.Such/Method", f"/{SPEECH}/Nothing", "/foretell.internal.Replica/About"]
)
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
        assert failure(echo(channel, [b""], "Die")).code() is StatusCode.UNAVAILABLE
        assert failure(bystander).code() is StatusCode.UNAVAILABLE
    assert healthz(server) == (503, {**WELL, "test.Echo": False})
    assert health(channel, SPEECH) == health(channel, "liveness") == "SERVING"
    eventually(lambda: healthz(server)[0] == 200)
    assert [reply.value for reply in echo(channel, [b"back"])] == [b"back"]
