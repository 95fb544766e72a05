"""The Voice section, with a model of tiny random weights."""

import io
import wave

import httpx2
import pytest
from selenium.webdriver.support.select import Select

from benchmarks.page.server import LocalServer
from foretell.services.config import ServerOptions, select_applications
from tests.services.harness import voice_model


@pytest.fixture(scope="module")
def server(pytestconfig):
    options = ServerOptions(applications=select_applications(["tts"]), model=voice_model(pytestconfig))
    with LocalServer(options) as server:
        yield server


def test_an_error_goes_with_the_next_success(page):
    page.goto()
    page.click("#say .primary")
    page.expect("#tts .error", "cannot say 'battery'")
    page.fill("#text", "Open.")
    page.click("#say .primary")
    page.expect("#tts .figures", "tokens a pass")
    assert not page.text("#tts .error")


def test_the_chosen_voice_and_speed_are_played_and_saved(page, server):
    page.goto()
    page.fill("#text", "The door is open.")
    assert page.js("return [...voice.options].map((option) => option.value)") == ["voice"]
    Select(page.find("#speed")).select_by_value("2")
    page.click("#speak")
    with wave.open(io.BytesIO(page.download("#save-sound", ".wav"))) as file:
        rate, samples = file.getframerate(), file.readframes(file.getnframes())
    body = {"input": "The door is open.", "speed": 2, "response_format": "pcm"}
    assert (
        samples
        == httpx2.post(f"http://{server.http_address}/v1/audio/speech", json=body, trust_env=False).content
    )
    assert page.wait(lambda: page.js("return player.duration || 0")) == pytest.approx(
        len(samples) / 2 / rate, abs=0.01
    )
