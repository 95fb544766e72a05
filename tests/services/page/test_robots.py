"""The Robots section and its routes, with a policy of tiny random weights."""

import contextlib
import itertools
import json
import queue
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import httpx2
import pytest
from selenium.webdriver import Keys
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from benchmarks.page.server import LocalServer
from foretell import Client, ControlLoop
from foretell.api.errors import OptionError
from foretell.services.config import Access, ServerOptions, select_applications
from tests.services.harness import policy_model
from tests.services.page.conftest import KEY
from tests.tiny_policy import observation

OTHER_KEY = "the-key-of-another-tenant"


@pytest.fixture(scope="module")
def server(pytestconfig, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(f"{KEY}\n{OTHER_KEY}")
    options = ServerOptions(
        applications=select_applications(["vla"]),
        model=policy_model(pytestconfig),
        access=Access(api_keys_file=str(keys)),
    )
    with LocalServer(options) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.grpc_address, api_key=KEY) as client:
        yield client


@contextlib.contextmanager
def robot(client, name="arm"):
    """A function that sends an observation on a named stream, and returns its chunk."""
    inputs = queue.SimpleQueue()
    with client.control(iter(inputs.get, None), name=name) as chunks, contextlib.ExitStack() as stack:
        stack.callback(inputs.put, None)
        yield lambda **changes: inputs.put(replace(observation(), **changes)) or next(chunks)


def watcher(server, key):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return connect(f"ws://{server.http_address}/robots?stream=arm", additional_headers=headers, proxy=None)


def next_update(socket):
    return next(message for message in map(json.loads, socket) if message["type"] != "heartbeat")


def test_the_page_shows_a_robot_through_a_refusal_a_break_and_its_end(page, proxy, client):
    page.resize(340, 700)
    page.goto()
    page.fill("#key", KEY, Keys.ENTER)
    with robot(client) as act:
        chunk = act(step=5, dry_steps=3)
        page.expect("#robot-instruction", "open the drawer")
        page.expect("#robot-delay", "s")
        assert page.texts("#robot-step, #robot-dry") == ["5", "3"]
        assert [*map(float, page.texts("#robot-plot b"))] == pytest.approx(chunk.actions[0], abs=0.006)
        assert page.texts("#robot-plot span")[-1] == "Gripper"
        assert (
            page.wait(lambda: page.js("return document.querySelector('#robot-cameras img').naturalWidth"))
            == 96
        )
        assert "tokens a pass" in page.text("#vla .figures")
        assert page.js("return document.documentElement.scrollWidth") <= 340

        act(step=6, images={"front": b"not a picture"})
        page.expect("#vla .error", "refused an observation")
        proxy.drop()
        act(step=7)
        page.expect("#robot-step", "7")
        page.expect("#vla .status", "Watching arm")
    page.expect("#vla .status", "Waiting for a stream named arm")


def test_the_example_command_has_the_servers_own_port_also_after_a_restart(page, server):
    page.goto()
    page.fill("#key", KEY, Keys.ENTER)
    for restart in (False, True):
        if restart:
            server.close()
            server.start()
        page.expect("#robot-command", f"your-key foretell rollout --server {server.grpc_address} --name")


def test_a_stream_is_seen_only_with_its_own_key(server, client):
    def names(key):
        url, headers = f"http://{server.http_address}/robots/streams", {"Authorization": f"Bearer {key}"}
        return httpx2.get(url, headers=headers, trust_env=False).json()

    with robot(client) as act:
        act()
        assert (names(KEY), names(OTHER_KEY)) == (["arm"], [])
        with watcher(server, OTHER_KEY) as socket:
            update = next_update(socket)
        assert (update["live"], update["observation"], update["chunks"]) == (False, None, [])
        with pytest.raises(InvalidStatus, match="401"):
            watcher(server, None)


def test_a_robot_that_is_running_keeps_its_name(client):
    with robot(client) as act, ThreadPoolExecutor() as pool:
        second = pool.submit(client.control, [], name="arm")
        while not wait([second], 0.1).done:
            act()
        with pytest.raises(OptionError, match="another stream is named 'arm'"):
            second.result()


def test_a_slow_watcher_skips_to_the_latest_and_holds_no_robot_up(server, client):
    with robot(client) as act, watcher(server, KEY) as socket:
        assert next_update(socket)["live"]
        assert {act(step=step).status for step in range(40)} == {"complete"}
        socket.send("next")
        update = next_update(socket)
    assert update["observation"]["step"] == 39
    assert [chunk["step"] for chunk in update["chunks"]] == [*range(8, 40)]


def test_a_control_loop_names_its_stream_and_reports_its_dry_steps(server, client):
    with ControlLoop(client, observation, 10_000, name="arm") as loop:  # No policy keeps up with this rate.
        ticks = itertools.dropwhile(lambda tick: tick.action is None, loop)
        dry = replies = 0
        while not dry or replies < 3:
            tick = next(ticks)
            dry, replies = dry + (tick.action is None), replies + bool(dry and tick.chunk)
        with watcher(server, KEY) as socket:
            assert 0 < next_update(socket)["observation"]["dry_steps"] <= dry
    with pytest.raises(OptionError, match="must be a Client"):
        ControlLoop(object(), observation, None, name="arm")
