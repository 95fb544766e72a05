"""What phones and scanners save gives the answer of its pixels, by each route."""

import base64
import json

import pytest
from PIL import Image

from benchmarks.page.server import LocalServer
from foretell import DescribeOptions
from foretell.media.picture import load_picture
from foretell.services.config import ServerOptions, select_applications
from tests.answers import encoded
from tests.pictures import display_p3, heic, tiff
from tests.services.harness import foretell, vision_model
from tests.tiny_vlm import picture

PAGES = [Image.fromarray(picture(seed)) for seed in range(2)]
WIDE_GAMUT, AVIF = heic(PAGES[0], icc_profile=display_p3()), encoded(picture(0), "AVIF")
FILES = {
    "heic": (WIDE_GAMUT, [load_picture(WIDE_GAMUT)]),
    "avif": (AVIF, [load_picture(AVIF)]),
    "tiff": (tiff(*PAGES), PAGES),
}


@pytest.fixture(scope="module")
def server(pytestconfig):
    options = ServerOptions(applications=select_applications(["vlm"]), model=vision_model(pytestconfig))
    with LocalServer(options) as server:
        yield server


@pytest.mark.parametrize("kind", FILES)
def test_each_route_gives_the_answer_of_the_pixels(server, own, http, tmp_path, kind):
    (data, pixels), options = FILES[kind], DescribeOptions(max_tokens=12)
    expected = own.describe(pixels, "Why?", options).text
    assert own.describe(data, "Why?", options).text == expected

    (tmp_path / f"a.{kind}").write_bytes(data)
    flags = ("--server", server.grpc_address, "--prompt", "Why?", "--max-tokens", 12, "--format", "json")
    assert json.loads(foretell("describe", tmp_path, *flags).stdout)["text"] == expected

    url = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Why?"}]
    body = {
        "model": "m",
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 12,
        "temperature": 0,
    }
    assert http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"] == expected
