"""Voice agent frameworks, through their own clients and with their own defaults."""

import contextlib
import socket
import threading
from types import SimpleNamespace

import pytest
import soxr
import uvicorn
from fastapi import FastAPI

from foretell import AsyncClient, Audio, UnavailableError
from foretell.api.defaults import RequestDefaults
from foretell.services.adapters.openai import realtime
from tests.services.adapters import peers
from tests.speech import SENTENCES, samples, silence, spoken, to_pcm

REPLY = "The door is open."
SAID = spoken(SENTENCES[0])


@pytest.fixture
def run(server, tmp_path):
    """Run a peer on one sentence and a pause, with the server in the place of OpenAI's."""
    (tmp_path / "audio").write_bytes(to_pcm(soxr.resample(samples(0, 3.4), 16000, 24000), silence(1.5)))
    address = {"OPENAI_BASE_URL": f"http://{server.http_address}/v1", "OPENAI_API_KEY": "none"}
    return lambda name, *others: peers.run(name, tmp_path / "audio", REPLY, *others, **address)


@pytest.fixture(scope="module")
def seconds(own):
    """The length of the reply's sound, which an MP3 pads a little."""
    return pytest.approx(sum(e.seconds for e in own.speak(REPLY) if isinstance(e, Audio)), abs=0.12)


@contextlib.contextmanager
def unavailable_once(server):
    """The URL of a Realtime route that has no replica for its first caller, and then uses `server`."""
    errors = [UnavailableError("no replica is ready")]

    async def about(application):
        if errors:
            raise errors.pop()
        return SimpleNamespace(model="model")

    app = FastAPI()
    app.include_router(realtime.router)
    app.state.models = SimpleNamespace(
        applications={"asr"},
        about=about,
        defaults=lambda application: RequestDefaults(),
        client=lambda *_: AsyncClient(server.grpc_address),
    )
    web = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=web.run, args=([listener],), daemon=True)).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            web.should_exit = True
            thread.join()


def test_pipecat(run, seconds):
    found = run("pipecat_openai.py")
    assert ([*map(spoken, found["heard"])], found["seconds"]) == ([SAID, SAID], seconds)


def test_livekit_agents(run, server, seconds):
    with unavailable_once(server) as url:
        found = run("livekit_openai.py", url)
    assert (spoken(found["whole"]), found["seconds"]) == (SAID, seconds)
    for live in (found["live"], found["reconnected"]):
        assert (spoken(live["text"]), live["events"][0]) == (SAID, "start_of_speech")
        assert "end_of_speech" in live["events"]


def test_openais_agents_sdk(run, seconds):
    for found in run("agents_voice.py"):
        assert ([*map(spoken, found["heard"])], found["seconds"]) == ([SAID], seconds)
