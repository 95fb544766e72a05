"""A server with defaults and limits of its own, through every route."""

import importlib
import json
import os

import grpc
import httpx2
import json_numpy
import numpy as np
import pytest
from riva.client.proto import riva_asr_pb2 as riva
from riva.client.proto.riva_asr_pb2_grpc import RivaSpeechRecognitionStub
from websockets.sync.client import connect

from foretell import (
    Client,
    ControlOptions,
    DescribeOptions,
    Message,
    OptionError,
    SpeakOptions,
    TranscribeOptions,
)
from foretell.api.defaults import RequestDefaults
from foretell.services import processes
from foretell.services.adapters import arrays
from foretell.services.config import APPLICATIONS, Application, Limits, Scaling
from foretell.services.config_file import read_config
from foretell.services.launcher import launch
from tests.services.harness import MODEL, policy_model, vision_model, voice_model
from tests.speech import PCM, finals, pcm, wav
from tests.tiny_policy import observation
from tests.tiny_speech import sound

CONFIG = """
grpc_port = 0
http_port = 0

[asr.defaults]
languages = "fr"
endpoint_seconds = 0.8

[vlm.defaults]
max_tokens = 3
temperature = 5
seed = 7

[vla.defaults]
horizon = 2

[vla.limits]
max_action = [0.01, 0.01, 0.01, inf]

[tts.defaults]
seed = 7
"""
AUDIO = pcm(end=3.2)


@pytest.fixture(scope="module")
def server(pytestconfig, tmp_path_factory):
    (path := tmp_path_factory.mktemp("defaults") / "a.toml").write_text(CONFIG)
    options = read_config(path)
    options.model.update(
        asr=MODEL,
        vlm=vision_model(pytestconfig),
        vla=policy_model(pytestconfig),
        tts=voice_model(pytestconfig),
    )
    with launch(options) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc_address) as opened:
        yield opened


def post(server, path, **request):
    url = f"http://{server.http_address}{path}"
    return httpx2.post(url, **request, trust_env=False, timeout=120).raise_for_status()


def test_the_language_over_grpc_and_riva(server, client):
    assert client.transcribe(wav(AUDIO)).language == "fr"
    assert finals(client.stream([AUDIO], PCM))[0].language == "fr"
    assert client.transcribe(wav(AUDIO), TranscribeOptions(languages=())).language == "en"
    with grpc.insecure_channel(server.grpc_address) as channel:
        for code, language in (("", "fr"), ("multi", "en")):
            request = riva.RecognizeRequest(config={"language_code": code}, audio=wav(AUDIO))
            (result,) = RivaSpeechRecognitionStub(channel).Recognize(request).results
            assert result.alternatives[0].language_code == [language]


def test_the_language_over_http(server):
    for given, language in (({}, "french"), ({"language": ""}, "english")):
        form = {"data": {"response_format": "verbose_json", **given}, "files": {"file": wav(AUDIO)}}
        assert post(server, "/v1/audio/transcriptions", **form).json()["language"] == language
    with connect(f"ws://{server.http_address}/captions", proxy=None) as page:
        for message in (json.dumps({"language": ""}), AUDIO, "end"):
            page.send(message)
        assert next(e for e in map(json.loads, page) if e["type"] == "final")["language"] == "fr"


def test_realtime_reports_the_pause_that_is_in_force(server):
    def pause():
        return json.loads(socket.recv())["session"]["audio"]["input"]["turn_detection"]["silence_duration_ms"]

    with connect(f"ws://{server.http_address}/v1/realtime", proxy=None) as socket:
        assert pause() == 800
        session = {"audio": {"input": {"turn_detection": {"silence_duration_ms": 500}}}}
        socket.send(json.dumps({"type": "session.update", "session": session}))
        assert pause() == 500


def test_answers(server, client):
    def own(**options):
        return [*client.chat([Message("user", "Why?")], DescribeOptions(**options))][-1]

    def openai(**fields):
        body = {"messages": [{"role": "user", "content": "Why?"}], **fields}
        return post(server, "/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]

    assert (own().stats.tokens, own(max_tokens=256).stats.tokens) == (3, 256)
    assert openai(max_tokens=20) == own(max_tokens=20).text == own(max_tokens=20, temperature=5, seed=7).text
    assert openai(max_tokens=20, temperature=0) == own(max_tokens=20, temperature=0).text
    assert own(max_tokens=20, temperature=0).text != own(max_tokens=20).text


def test_speech(server, client):
    def openai(**fields):
        body = {"input": "The door.", "response_format": "pcm", **fields}
        return post(server, "/v1/audio/speech", json=body).content

    def own(**options):
        return sound(client.speak("The door.", SpeakOptions(**options))).tobytes()

    assert own() == own(seed=7) != own(seed=0)
    assert openai() == openai(seed=7) != openai(seed=0)


@pytest.mark.parametrize(("asked", "applied"), [(None, 0.01), (9, 0.01), (0.001, 0.001)])
def test_no_route_loosens_a_robot_s_limit(server, client, asked, applied):
    seen, options = observation(), ControlOptions(max_action=(asked,)) if asked else ControlOptions()
    query = f"?max_action={asked}" if asked else ""
    message = {"image": seen.images["front"], "prompt": seen.instruction, "state": np.array(seen.state)}
    (streamed,) = client.control([seen], options)
    with connect(f"ws://{server.http_address}/{query}", proxy=None) as socket:
        socket.recv()
        socket.send(arrays.pack(message))
        openpi = arrays.unpack(socket.recv())["actions"]
    openvla = json_numpy.loads(post(server, f"/act{query}", content=json_numpy.dumps(message)).text)
    for actions in (client.act(seen, options).actions, streamed.actions, openpi):
        assert np.shape(actions) == (2, 4) and np.abs(actions)[:, :3].max() == applied
    assert np.abs(openvla[:3]).max() == applied


def test_each_application_s_threads_are_as_nice_as_its_urgency(server, client):
    def niceness(name):
        title = f"ray::ServeReplica:{name}"
        (replica,) = (p for p in processes.members(server.pid) if "".join(p.cmdline()).startswith(title))
        return max(os.getpriority(os.PRIO_PROCESS, thread.id) for thread in replica.threads())

    expected = [min(os.nice(0) + more, 19) for more in (0, 10, 19)]
    assert [niceness(name) for name in ("vla", "tts", "vlm")] == expected


@pytest.mark.parametrize(
    ("defaults", "model", "cause"),
    [
        (RequestDefaults("vla", limits={"max_action": [1, 1]}), policy_model, "max_action has 2 values"),
        (RequestDefaults("vlm", {"draft": "eagle"}), vision_model, "needs a trained drafter"),
        (RequestDefaults("tts", {"voice": "nobody"}), voice_model, "nobody"),
    ],
)
def test_a_default_that_does_not_fit_the_model_ends_the_start(pytestconfig, defaults, model, cause):
    application = Application(defaults.modality, model(pytestconfig), Scaling(), Limits(), (), defaults)
    with pytest.raises(OptionError, match=cause):
        importlib.import_module(APPLICATIONS[defaults.modality]).Service(application)
