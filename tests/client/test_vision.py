"""What both clients send about pictures, to a plain gRPC server."""

import asyncio
import threading
from pathlib import Path

import numpy as np
import pytest

from foretell import (
    AsyncClient,
    Cancel,
    Client,
    Delta,
    DescribeOptions,
    Frame,
    InputError,
    Message,
    Question,
    RawFrame,
    Refused,
)
from foretell.api.wire import MAX_MESSAGE_BYTES
from foretell.media.picture import load_picture
from tests.answers import answer, encoded, noise

PIXEL = RawFrame(b"abc", 1, 1)


def call_blocking(address, method, *arguments, into=None, **options):
    with Client(address) as client:
        result = getattr(client, method)(*arguments, **options)
        if method == "describe":
            return result
        events = [] if into is None else into
        events.extend(result)
        return events


def call_async(address, method, *arguments, into=None, **options):
    async def run():
        async with AsyncClient(address) as client:
            result = getattr(client, method)(*arguments, **options)
            if method == "describe":
                return await result
            events = [] if into is None else into
            async for event in result:
                events.append(event)
            return events

    return asyncio.run(run())


@pytest.fixture(params=[call_blocking, call_async])
def call(request, vision_server):
    return lambda *arguments, **options: request.param(vision_server.address, *arguments, **options)


def received(vision_server):
    return [vision_server.inputs.get() for _ in range(vision_server.inputs.qsize())]


def test_describe_sends_files_unchanged_and_arrays_as_pixels(call, vision_server, tmp_path):
    pixels, options = noise(3, 2), DescribeOptions(max_tokens=5, stop=(".",), min_change=0)
    (path := tmp_path / "a.jpg").write_bytes(file := encoded(pixels, "JPEG"))
    result = call("describe", [str(path), path, file, pixels, PIXEL], "Why?", options)
    raw = RawFrame(pixels.tobytes(), 3, 2)
    assert (vision_server.messages, vision_server.options) == (
        [Message("user", (file, file, file, raw, PIXEL, "Why?"))],
        options,
    )
    assert (result.text, result.stats.tokens) == ("A cat.", 3)


def test_in_a_conversation_a_string_is_text(call, vision_server):
    messages = [Message("system", "Be brief."), Message("user", (__file__, PIXEL))]
    delta, last = call("chat", messages)
    assert (delta, last.text, vision_server.messages) == (Delta(text="A cat."), "A cat.", messages)


def test_a_missing_file_is_named(call):
    with pytest.raises(InputError, match=r"cannot open absent\.jpg"):
        call("describe", "absent.jpg")


def test_a_request_over_the_limit_is_refused_with_its_size(call):
    with pytest.raises(InputError, match=r"too large to send: it takes 33,55\d,\d+ bytes.*32 MiB"):
        call("describe", [bytes(MAX_MESSAGE_BYTES // 2)] * 2)


def test_pixels_over_the_limit_are_packed_without_loss(vision_server):
    photograph = np.tile(noise(32, 1), (3024, 126, 1))
    call_blocking(vision_server.address, "describe", photograph)
    assert np.array_equal(load_picture(vision_server.messages[0].parts[0]), photograph)


def test_without_live_every_input_is_sent_in_order(call, vision_server):
    inputs = [*(Frame(PIXEL, time) for time in range(20)), Question(), Cancel(3)]
    assert call("watch", inputs, live=False) == [answer("(1, 1)", time=19)]
    assert received(vision_server) == inputs
    assert (vision_server.config.live, vision_server.config.acknowledge) == (False, False)


def test_a_fast_camera_leaves_no_backlog_and_delays_no_question(call, vision_server):
    def inputs():
        yield Frame(PIXEL, 0)
        assert vision_server.inputs.get(timeout=60).time == 0
        # The server has acknowledged nothing, as if the link were slow.
        yield from (Frame(PIXEL, time) for time in range(1, 100))
        yield Cancel()
        assert vision_server.inputs.get(timeout=60) == Cancel()
        yield Question("take")
        assert [vision_server.inputs.get(timeout=60) for _ in range(2)] == [
            Frame(PIXEL, 99),
            Question("take"),
        ]
        yield Question("take")
        yield Frame(PIXEL, 100)
        assert [vision_server.inputs.get(timeout=60) for _ in range(2)] == [
            Question("take"),
            Frame(PIXEL, 100),
        ]
        yield from (Frame(PIXEL, time) for time in range(101, 200))

    assert call("watch", inputs()) == []
    assert received(vision_server) == [Frame(PIXEL, 199)]
    assert (vision_server.config.live, vision_server.config.acknowledge) == (True, True)


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize(
    ("picture", "cause"),
    [(Path("absent"), "cannot open absent"), (7, "not int"), (bytes(MAX_MESSAGE_BYTES), "too large to send")],
    ids=["missing", "type", "size"],
)
def test_a_frame_that_cannot_be_sent_is_refused_and_the_stream_goes_on(call, picture, cause, live):
    refused, last = call("watch", [Frame(picture, 1), Question(), Frame(PIXEL, 2), Question()], live=live)
    assert (type(refused), refused.time, cause in refused.error) == (Refused, 1, True)
    assert last == answer("(1, 1)", time=2)


def test_a_camera_may_reuse_its_buffer(call, vision_server):
    def inputs():
        yield Frame(PIXEL)
        vision_server.inputs.get(timeout=60)
        yield Frame(buffer := np.zeros((1, 1, 3), np.uint8))
        buffer += 1

    call("watch", inputs())
    assert received(vision_server) == [Frame(RawFrame(bytes(3), 1, 1))]


def test_an_exception_from_the_inputs_comes_after_the_open_answers(call):
    def inputs():
        yield from (Frame(PIXEL), Question())
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        call("watch", inputs(), into=(events := []))
    assert events == [answer("(1, 1)")]


def test_an_input_of_the_wrong_type_is_named(call):
    with pytest.raises(InputError, match="not str"):
        call("watch", ["What is this?"])


def test_closing_a_watch_ends_the_call_and_releases_the_camera(vision_server):
    released = threading.Event()

    def camera():
        try:
            while not released.wait(0.01):
                yield Frame(PIXEL)
        finally:
            released.set()

    with Client(vision_server.address) as client:
        with client.watch(camera()) as events:
            vision_server.inputs.get(timeout=60)
        assert (list(events), vision_server.ended.wait(60), released.wait(60)) == ([], True, True)
