"""The Pictures section, with a model of tiny random weights."""

import base64
import io

import pytest
from selenium.webdriver import Keys

from benchmarks.page.server import LocalServer
from foretell.media.picture import load_picture
from foretell.services.config import ServerOptions, select_applications
from tests.services.harness import vision_model
from tests.writing import least_contrast, writing


@pytest.fixture(scope="module")
def server(pytestconfig):
    options = ServerOptions(applications=select_applications(["vlm"]), model=vision_model(pytestconfig))
    with LocalServer(options) as server:
        yield server


def test_a_picture_is_answered_and_keeps_its_transparency(page):
    page.goto()
    page.js("""const real = fetch;
        window.fetch = (path, init) => (window.sent ??= init.body && JSON.parse(init.body), real(path, init))
    """)
    page.find("#question").send_keys(Keys.ENTER)
    page.expect("#vlm .error", "Choose a picture")
    image = writing("white", "black")
    image.save(file := io.BytesIO(), "PNG")
    page.upload("#picture", "a.png", file.getvalue())
    page.find("#preview")
    page.find("#question").send_keys(Keys.ENTER)
    page.expect("#vlm .figures", "tokens a pass")
    assert not page.text("#vlm .error")
    url = page.js("return sent.messages[0].content[0].image_url.url")
    assert least_contrast(load_picture(base64.b64decode(url.partition(",")[2])), image) >= 90
