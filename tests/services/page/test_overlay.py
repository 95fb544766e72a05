"""The overlay and the names of streams, on a server with keys."""

import json
import queue
import threading

import httpx2
import pytest
from websockets.sync.client import connect

from benchmarks.page import tones
from benchmarks.page.proxy import Proxy
from foretell import Client, Final, OptionError
from tests.services.page.conftest import KEY
from tests.services.page.test_frame import enter
from tests.speech import PCM, wav


@pytest.fixture(scope="module")
def server(server_with_key):
    return server_with_key


@pytest.fixture
def client(server):
    with Client(server.grpc_address, api_key=KEY) as client:
        yield client


def link(server):
    url, headers = (
        f"http://{server.http_address}/overlay/link?stream=hall",
        {"Authorization": f"Bearer {KEY}"},
    )
    return "/" + httpx2.get(url, headers=headers, trust_env=False).json()["url"]


def sound(text):
    return tones.sound(tones.script(text))


def follow(page, url):
    page.goto(url)
    page.find("body[data-state=ready]")


def test_a_wrong_pass_and_a_missing_one_are_named(page, server):
    page.goto(link(server)[:-1])
    page.expect("#problem", "The pass in this link is not valid")
    page.goto("/overlay?stream=hall")
    page.expect("#problem", "This link has no pass")


def test_the_pages_link_follows_its_stream_alone_at_the_chosen_size(page, browser, proxy, client):
    enter(page)
    page.fill("#name", "a hall")
    page.expect("#name-error", "A name has only")
    page.fill("#name", "hall")
    page.find("#overlay-size").send_keys("Large")
    url = page.find("#overlay[href*='size=150']").get_property("href")
    with browser.tab(proxy.address) as overlay:
        overlay.resize(375, 700)
        follow(overlay, f"{url}&clear=600")
        list(client.stream([sound("boats wait.")], PCM, name="other"))
        page.front()
        page.upload("#recording", "a.wav", wav(sound(f"gulls {tones.MARKUP}.")))
        page.expect("#asr .status", "Finished")
        overlay.front()
        overlay.wait(lambda: overlay.text("#window") == f"gulls {tones.MARKUP}.")
        style = (
            "const style = getComputedStyle(document.body); return [style.fontSize, style.backgroundColor]"
        )
        assert overlay.js(style) == ["36px", "rgba(0, 0, 0, 0)"]


def test_it_mends_a_stall_unseen_limits_its_lines_and_clears(page, proxy, server, client):
    follow(page, link(server) + "&lines=3&clear=3")
    page.js("document.body.dataset.state = 'stalled'")
    proxy.stall()
    page.find("body[data-state=ready]")
    list(client.stream([sound("harbour walls then lights come on along shore. " * 6)], PCM, name="hall"))
    lines = """const box = document.getElementById("window");
        return box.offsetHeight / parseFloat(getComputedStyle(box).lineHeight)"""
    page.wait(lambda: round(page.js(lines), 1) == 3)
    assert not page.text("#problem")
    page.wait(lambda: not page.text("#window"))


def test_a_second_stream_is_refused_a_name_until_the_first_ends(client):
    def microphone():
        while not stopped.wait(0.1):
            yield bytes(3200)

    stopped = threading.Event()
    first = client.stream(microphone(), PCM, name="hall")
    with first, pytest.raises(OptionError, match="another stream is named 'hall'"):
        client.stream([], PCM, name="hall")
    stopped.set()
    assert any(isinstance(event, Final) for event in client.stream([sound("tide.")], PCM, name="hall"))


def test_a_silent_stream_locks_nobody_out_and_has_its_name_back_afterwards(server, client):
    """To the server, it is like the broken call of a restarted program, or of a client with no stream id."""
    audio = queue.SimpleQueue()
    with (
        client.stream(iter(audio.get, None), PCM, name="hall"),
        connect(f"ws://{server.http_address}{link(server)}", proxy=None) as overlay,
    ):
        finals = (event["text"] for event in map(json.loads, overlay) if event["type"] == "final")
        assert json.loads(overlay.recv())["type"] == "ready"
        list(client.stream([sound("tide.")], PCM, name="hall"))
        assert next(finals) == "tide."
        for chunk in (sound("boats wait."), None):
            audio.put(chunk)
        assert next(finals) == "boats wait."


def test_a_resumed_stream_takes_its_name_back_and_its_overlay_sees_nothing_twice(server):
    audio, speech = queue.SimpleQueue(), sound("boats wait. gulls circle.")
    with (
        Proxy(server.grpc_address) as proxy,
        Client(proxy.address, api_key=KEY) as client,
        client.stream(iter(audio.get, None), PCM, name="hall") as events,
        connect(f"ws://{server.http_address}{link(server)}", proxy=None) as overlay,
    ):
        finals = (event["text"] for event in map(json.loads, overlay) if event["type"] == "final")
        assert json.loads(overlay.recv())["type"] == "ready"
        proxy.stall(to_server=False)
        audio.put(speech[:70_400])
        assert next(finals) == "boats wait."
        proxy.drop(at_server=False)  # The server still takes the first call to be open.
        for rest in (speech[70_400:], None):
            audio.put(rest)
        assert [event.text for event in events if isinstance(event, Final)] == [
            "boats wait.",
            "gulls circle.",
        ]
        assert next(finals) == "gulls circle."
