"""One server with two Base64 keys, started under a lax umask: what each key and each user can see."""

import base64
import contextlib
import io
import json
import os
import stat
from urllib.parse import quote

import httpx2
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from foretell import Answer, Client, DescribeOptions, Final, Frame, OptionError, Question
from foretell.media.picture import load_picture
from foretell.services import access
from foretell.services.config import APPLICATIONS, Access, ServerOptions
from foretell.services.launcher import launch
from tests.answers import encoded
from tests.services.harness import MODEL, vision_model
from tests.speech import PCM, pcm
from tests.tiny_vlm import picture
from tests.writing import writing

KEYS = ("first+key/for+the/tests0Aw==", "/second+key/for+the/tests0A=")
SHORT = DescribeOptions(max_tokens=12)


@pytest.fixture(scope="module")
def server(pytestconfig, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text("\n".join(KEYS))
    options = ServerOptions(
        applications={name: APPLICATIONS[name] for name in ("asr", "vlm")},
        grpc_port=0,
        http_port=0,
        model={"asr": MODEL, "vlm": vision_model(pytestconfig)},
        access=Access(api_keys_file=str(keys)),
    )
    umask = os.umask(0)
    try:
        with launch(options) as server:
            os.umask(umask)
            yield server
    finally:
        os.umask(umask)


def describe(server, key, source):
    with Client(server.grpc_address, api_key=key) as client:
        return client.describe(source, "What?", SHORT)


def watch(server, key, source):
    with Client(server.grpc_address, api_key=key) as client:
        events = client.watch([Frame(source), Question("What?")], SHORT, live=False)
        return [event for event in events if isinstance(event, Answer)].pop()


def complete(server, key, data):
    """Every caller names the same cache, in each field that might be taken for one."""
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 12}
    return httpx2.post(
        f"http://{server.http_address}/v1/chat/completions",
        json=body | {"prompt_cache_key": "shared", "user": "shared"},
        headers={"Authorization": f"Bearer {key}"},
        trust_env=False,
        timeout=120,
    ).json()


@pytest.mark.skipif(os.name != "posix", reason="reads POSIX modes")
def test_the_temporary_folder_is_private_and_holds_all_of_rays_files(server):
    assert stat.S_IMODE(server.folder.stat().st_mode) == 0o700
    assert stat.S_ISSOCK((server.folder / "ray/session_latest/sockets/raylet").stat().st_mode)
    assert (server.folder / "ray/session_latest/logs/raylet.out").is_file()
    assert (server.folder / "home/ray_bootstrap_config.yaml").is_file()


@pytest.mark.parametrize(("seed", "ask"), [(1, describe), (2, watch)])
def test_grpc_shares_caches_only_within_a_key(server, seed, ask):
    answers = [ask(server, key, picture(seed)) for key in KEYS * 2]
    assert [(a.encoded_tiles, a.cached_tokens > 0) for a in answers] == [(1, False)] * 2 + [(0, True)] * 2


def test_http_shares_caches_only_within_a_key_and_with_its_grpc_calls(server):
    data = encoded(picture(3))
    usages = [complete(server, key, data)["usage"] for key in KEYS * 2]
    assert [u["prompt_tokens_details"]["cached_tokens"] > 0 for u in usages] == [False, False, True, True]
    assert describe(server, KEYS[0], data).encoded_tiles == 0


def test_two_keys_that_use_one_stream_name_each_see_only_their_own_captions(server):
    def follow(key, by_pass):
        headers, path = {"Authorization": f"Bearer {key}"}, "overlay?stream=same"
        if by_pass:
            url = f"http://{server.http_address}/overlay/link?stream=same"
            headers, path = {}, httpx2.get(url, headers=headers, trust_env=False).json()["url"]
        link = connect(f"ws://{server.http_address}/{path}", proxy=None, additional_headers=headers)
        assert json.loads(stack.enter_context(link).recv())["type"] == "ready"
        return link

    def first_final(link):
        return next(e["text"] for e in map(json.loads, link) if e["type"] == "final")

    with contextlib.ExitStack() as stack:
        links = [follow(key, by_pass) for key in KEYS for by_pass in (True, False)]
        said = []
        for key, audio in zip(KEYS, (pcm(end=3.5), pcm(8)), strict=True):
            with Client(server.grpc_address, api_key=key) as client:
                events = list(client.stream([audio], PCM, name="same"))
            said.append(next(event.text for event in events if isinstance(event, Final)))
        assert said[0] != said[1]
        assert [first_final(link) for link in links] == [said[0], said[0], said[1], said[1]]


@pytest.mark.parametrize("line", [f"API_KEY={KEYS[0]}", "short/key=", f"{KEYS[0]} laptop"])
def test_a_line_that_is_more_or_less_than_a_key_is_named(line, tmp_path):
    (tmp_path / "keys").write_text(f"{KEYS[1]}\n{line}\n")
    with pytest.raises(OptionError, match="line 2"):
        access.read_digests(Access(api_keys_file=str(tmp_path / "keys")))


def test_without_keys_a_client_cannot_choose_a_salt():
    assert access.tenant_of((), KEYS[0]) == access.tenant_of((), "") == ""


def test_transparency_reaches_the_model_alike_by_every_route(server):
    image = writing("white")
    image.save(file := io.BytesIO(), "PNG")
    legible, blank = (describe(server, KEYS[0], p).text for p in (load_picture(image), writing()))
    texts = [describe(server, KEYS[0], source).text for source in (image, file.getvalue())]
    texts.append(complete(server, KEYS[0], file.getvalue())["choices"][0]["message"]["content"])
    assert texts == [legible] * 3 and legible != blank


def test_a_websocket_takes_a_base64_key_as_a_header_or_a_subprotocol(server):
    def greeting(**options):
        with connect(f"ws://{server.http_address}/v1/realtime", proxy=None, **options) as link:
            return link.recv()

    def offer(key):
        return ["realtime", f"openai-insecure-api-key.{key}"]

    for key in KEYS:
        assert "session.created" in greeting(additional_headers={"Authorization": f"Api-Key {key}"})
        for safe in ("", "+"):
            assert "session.created" in greeting(subprotocols=offer(quote(key, safe)))
    with pytest.raises(InvalidStatus, match="401"):
        greeting(subprotocols=offer(quote(KEYS[0][:-1], "")))
