"""One server with keys, TLS, tight limits and autoscaling, from its start to its draining. Keep the order."""

import contextlib
import json
import os
import queue
import signal
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import grpc
import httpx2
import psutil
import pytest
from google.protobuf.wrappers_pb2 import BytesValue
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from benchmarks.serving.inputs import replicas
from foretell import AuthenticationError, Client, Final, IdleError, Partial, UnavailableError
from foretell.services import processes
from foretell.services.config import APPLICATIONS, Access, Limits, Scaling, ServerOptions
from foretell.services.launcher import launch
from tests.services.apps.test_speech import fed, finals, until
from tests.services.edge.test_front_door import failure, health
from tests.services.harness import MODEL, ROOT, eventually, write_certificate
from tests.speech import PCM, SENTENCES, load, pcm, spoken, wav

KEY = "a-key-for-the-tests"
BEARER = {"authorization": f"Bearer {KEY}"}
IDLE = 20


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return write_certificate(tmp_path_factory.mktemp("tls"))[0]


@pytest.fixture(scope="module")
def server(certificate):
    (keys := certificate.with_name("keys")).write_text(f"another-key-for-tests\n{KEY}\n")
    options = ServerOptions(
        applications={"asr": APPLICATIONS["asr"], "echo": "tests.services.echo_app"},
        grpc_port=0,
        http_port=0,
        model={"asr": MODEL},
        scaling={
            "echo": Scaling(
                max_calls=8, max_replicas=2, target_load=0.5, upscale_seconds=0, downscale_seconds=0
            )
        },
        limits=Limits(
            message_bytes=1 << 20, idle_seconds=IDLE, drain_seconds=1, stall_seconds=15, delay_seconds=600
        ),
        access=Access(
            api_keys_file=str(keys), tls_certificate=str(certificate), tls_key=str(keys.with_name("key"))
        ),
        log_calls=True,
    )
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)), launch(options) as server:
        yield server


@pytest.fixture(scope="module")
def client(server, certificate):
    with Client(
        f"grpcs://{server.grpc_address}", api_key=KEY, ca_file=certificate, resume_seconds=120
    ) as client:
        yield client


@pytest.fixture(scope="module")
def channel(server, certificate):
    with grpc.secure_channel(
        server.grpc_address, grpc.ssl_channel_credentials(certificate.read_bytes())
    ) as channel:
        yield channel


@pytest.fixture(scope="module")
def https(server, certificate):
    with httpx2.Client(
        base_url=f"https://{server.http_address}", verify=trust(certificate), trust_env=False, timeout=120
    ) as client:
        yield client


def trust(certificate):
    return ssl.create_default_context(cafile=certificate)


def work(channel, seconds):
    call = channel.stream_stream("/test.Echo/Work", BytesValue.SerializeToString, BytesValue.FromString)
    return call((BytesValue(value=str(s).encode()) for s in seconds), metadata=[*BEARER.items()], timeout=240)


def test_grpc_needs_tls_and_a_key_except_for_health(server, channel, certificate):
    for key, cause in ((None, "needs an API key"), ("a-wrong-key-for-tests", "not valid")):
        with (
            Client(f"grpcs://{server.grpc_address}", api_key=key, ca_file=certificate) as client,
            pytest.raises(AuthenticationError, match=cause),
        ):
            client.stream([], PCM)
    riva = channel.stream_stream("/nvidia.riva.asr.RivaSpeechRecognition/Recognize")
    assert failure(riva(iter([b""]))).code() is StatusCode.UNAUTHENTICATED
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        ProtoReflectionDescriptorDatabase(channel).get_services()
    assert health(channel, "") == "SERVING"
    with Client(server.grpc_address, api_key=KEY) as plain, pytest.raises(UnavailableError):
        plain.stream([], PCM)


def test_no_inner_port_answers_without_a_key(server):
    """Each port is asked, in gRPC and in HTTP, for what Foretell, Serve and Ray would offer there."""
    ports = {
        connection.laddr.port
        for process in processes.members(server.pid)
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }
    methods = (
        "/foretell.v1.SpeechService/Transcribe",
        "/foretell.internal.Replica/About",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
        "/ray.serve.RayServeAPIService/ListApplications",
        "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo",
    )
    answers = []
    for port in ports:
        with grpc.insecure_channel(f"127.0.0.1:{port}") as inner:
            for method in methods:
                with contextlib.suppress(grpc.RpcError):
                    answers.append((port, method, inner.unary_unary(method)(b"", timeout=2)))
        for path in ("/", "/metrics", "/-/routes", "/logs", "/api/version"):
            with contextlib.suppress(httpx2.TransportError):
                if (
                    reply := httpx2.get(f"http://127.0.0.1:{port}{path}", trust_env=False, timeout=2)
                ).is_success:
                    answers.append((port, path, reply.text[:200]))
    assert len(ports) > 5
    assert not answers, answers


def test_http_needs_a_key_except_for_health_and_the_page(server, https, certificate):
    def opens(path, **options):
        with (
            contextlib.suppress(InvalidStatus),
            connect(
                f"wss://{server.http_address}/{path}", ssl=trust(certificate), proxy=None, **options
            ) as link,
        ):
            return link.recv()
        return ""

    assert {https.get(path).status_code for path in ("/", "/page/main.js", "/healthz", "/livez")} == {200}
    assert {https.get(path).status_code for path in ("/metrics", "/v1/models", "/overlay/link")} == {401}
    assert https.post("/act").json()["error"]["code"] == "invalid_api_key"
    assert https.post("/act", headers=BEARER).json()["error"]["code"] == "model_not_found"
    assert not any(map(opens, ("", "captions", "v1/realtime", "overlay?stream=a")))
    assert "not running" in opens("", additional_headers={"Authorization": f"Api-Key {KEY}"})
    assert "session.created" in opens(
        "v1/realtime", subprotocols=["realtime", f"openai-insecure-api-key.{KEY}"]
    )
    link = https.get("/overlay/link?stream=a", headers=BEARER).json()["url"]
    assert (KEY in link, "ready" in opens(link), opens(link.replace("=a&", "=b&"))) == (False, True, "")


def test_tls_sends_no_session_ticket(server, certificate):
    """One that arrives while a threaded client writes its request can make the client lose the request."""
    plain = socket.create_connection(server.http_address.split(":"), 120)
    with trust(certificate).wrap_socket(plain, server_hostname="127.0.0.1") as link:
        link.sendall(b"GET /livez HTTP/1.1\r\nHost: test\r\n\r\n")
        assert link.recv(12) == b"HTTP/1.1 200"
        assert (link.version(), link.session.has_ticket) == ("TLSv1.3", False)


def test_metrics_count_and_logs_hold_ids_but_no_content(server, https, caplog):
    headers, file = {**BEARER, "x-request-id": "mine-1"}, {"file": ("a.wav", wav(pcm(end=3.5)))}
    reply = https.post("/v1/audio/transcriptions", files=file, headers=headers)
    assert (reply.json()["text"], reply.headers["x-request-id"]) == (SENTENCES[0], "mine-1")
    # A well-formed code that the model lacks, so that the replica refuses it and not the gateway.
    assert https.post("/v1/audio/translations", files=file, data={"language": "tlh"}, headers=BEARER).is_error
    families = text_string_to_metric_families(https.get("/metrics", headers=BEARER).text)
    found = {
        (s.name.removeprefix("foretell_"), *s.labels.values()): s.value for f in families for s in f.samples
    }
    assert found["tokens_total", "asr"] == reply.json()["stats"]["tokens"]
    assert found["passes_total", "asr"] == reply.json()["stats"]["passes"]
    assert found["calls_total", "asr", "INVALID_ARGUMENT"] == found["ready", "asr"] == 1
    assert (found["queue_seconds_count", "asr"] > 0, found["kv_rows", "asr"]) == (True, 0)

    with caplog.at_level("INFO"):
        server.poll()
    assert "Call mine-1 to /foretell.v1.SpeechService/StreamTranscribe: OK" in caplog.text
    logs = caplog.text + "".join(
        p.read_text(errors="replace") for p in server.folder.glob("ray/session_2*/logs/**/*.*")
    )
    assert len(logs) > len(caplog.text)
    assert [text for text in (KEY, "morning train", "'tlh'") if text in logs] == []


def test_the_message_limit_is_the_configured_one(channel):
    assert failure(work(channel, ["0" * (1 << 20)])).code() is StatusCode.RESOURCE_EXHAUSTED


def test_a_stream_outlives_its_replica_and_a_stalled_one_is_replaced(server, client, channel):
    """Both at once, since each takes a replica's start."""
    stalled = work(channel, [0, 600])
    old = next(stalled).value
    with fed(client) as (put, events):
        put(pcm(end=5.5))
        before = until(events, Final)
        put(pcm(5.5, 6))
        assert until(events, Partial)[-1].lag > 0
        replicas(server, "asr")[0].send_signal(signal.SIGKILL)
        put(pcm(6))
        put(None)
        after = list(events)
    assert finals(before + after) == finals(load(MODEL.model, MODEL.precision).stream([pcm()], PCM))
    assert after[-1].duration == len(pcm()) / 32000
    assert failure(stalled).code() is StatusCode.UNAVAILABLE
    eventually(lambda: health(channel, "echo") == "SERVING")
    assert next(work(channel, [0])).value != old


def test_replicas_follow_the_load_and_idle_calls_end(server, client, channel, certificate):
    with fed(client) as (_, idle), socket.create_connection(server.http_address.split(":"), 120) as silent:
        silent = trust(certificate).wrap_socket(silent, server_hostname="127.0.0.1")
        silent.sendall(b"GET / HT")
        call = work(channel, [0.5] * 400)
        eventually(lambda: len({next(work(channel, [0])).value for _ in range(2)} | {next(call).value}) == 2)
        call.cancel()
        eventually(lambda: len(replicas(server, "echo")) == 1)
        with pytest.raises(IdleError, match=f"{IDLE} s"):
            next(idle)
        with silent, contextlib.suppress(ConnectionError):
            assert silent.recv(1) == b""


def test_draining_sends_the_finals_and_then_a_retryable_status(server, client, certificate):
    audio, impatient = queue.SimpleQueue(), Client.__new__(Client)
    impatient._connection = replace(client._connection, resume_seconds=0)
    address, access = f"wss://{server.http_address}/captions", {"additional_headers": BEARER}
    heard = []

    def follow(page):
        for message in map(json.loads, page):
            if message["type"] != "heartbeat":
                heard.append(message)
            with contextlib.suppress(ConnectionClosed):
                page.send(b"")  # A page that sends nothing is taken to have stalled.

    with (
        ThreadPoolExecutor() as pool,
        impatient.stream(iter(audio.get, None), PCM) as events,
        connect(address, ssl=trust(certificate), proxy=None, **access) as page,
    ):
        page.send("{}")
        for put in (audio.put, page.send):
            put(pcm(end=2.0))
        following = pool.submit(follow, page)
        until(events, Partial)
        eventually(lambda: any(message["type"] == "partial" for message in heard))
        (draining := threading.Thread(target=server.drain)).start()
        final = until(events, Final)[-1]
        assert (spoken(final.text)[:3], final.interrupted) == (["the", "morning", "train"], True)
        with pytest.raises(UnavailableError, match="stopping"):
            next(events)
        with pytest.raises(ConnectionClosed, match="1013"):
            following.result()
        assert (heard[-2]["text"], heard[-1]["type"]) == (final.text, "error")
    audio.put(None)
    draining.join()
    assert (server._stage, replicas(server, "asr")) == ("drained", [])
