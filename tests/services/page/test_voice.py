"""The Voice section, with a model of tiny random weights."""

import pytest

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
