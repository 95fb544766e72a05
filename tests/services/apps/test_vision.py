"""Questions about pictures over gRPC, with a real server and a tiny random model."""

import asyncio
import dataclasses
import json
import queue

import grpc
import pytest

from benchmarks.serving.inputs import metric
from foretell import (
    Answer,
    AsyncClient,
    Cancel,
    Client,
    Delta,
    DescribeOptions,
    Describer,
    Frame,
    InputError,
    Message,
    OptionError,
    Question,
    RawFrame,
    Refused,
)
from foretell.api.modalities import VLM
from foretell.api.v1 import vision_pb2 as pb
from foretell.api.v1.vision_pb2_grpc import VisionServiceStub
from foretell.api.wire import OPEN_KEY
from tests.answers import encoded, noise
from tests.services.harness import eventually, foretell, open_and_abandon, vision_model
from tests.tiny_vlm import picture

SHORT = DescribeOptions(max_tokens=12)


@pytest.fixture
def client(server):
    with Client(server.grpc_address) as client:
        yield client


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield VisionServiceStub(channel)


@pytest.fixture(scope="module")
def local(pytestconfig):
    with Describer(dataclasses.replace(vision_model(pytestconfig), threads=None)) as describer:
        yield describer


def results(events):
    """Without what depends on timing and on the caches."""
    return [
        (event.text, event.finish, event.prompt_tokens, event.time) if isinstance(event, Answer) else event
        for event in events
        if not isinstance(event, Delta)
    ]


def test_a_conversation_gives_the_in_process_answer(server, client, local):
    bgr = RawFrame(picture(2)[..., ::-1].tobytes(), 120, 90, "bgr")
    messages = [
        Message("user", (encoded(picture(1)), "And", bgr)),
        Message("assistant", "Blocks."),
        Message("user", (picture(3), "<image> Why?")),
    ]
    options = DescribeOptions(max_tokens=12, tiles=5, keep_visual=0.5, temperature=1, top_k=8, seed=3)
    *deltas, last = client.chat(messages, options)
    assert results([last]) == results(local.chat(messages, options))
    assert "".join(delta.text for delta in deltas) == last.text != ""
    assert (last.stats.tokens, bool(last.stats.lossy)) == (12, True)

    async def ask():
        async with AsyncClient(server.grpc_address) as client, client.chat(messages, options) as events:
            return [event async for event in events]

    assert results(asyncio.run(ask())) == results([last])


def test_a_phones_photograph_and_a_raw_4k_frame_pass(client, local):
    photograph = encoded(noise(4032, 3024), "JPEG", quality=97)
    assert len(photograph) > 15e6
    assert client.describe(photograph, options=SHORT).text == local.describe(photograph, options=SHORT).text
    inputs = [Frame(RawFrame(picture(1, 2160, 3840).tobytes(), 3840, 2160), 7), Question()]
    assert results(client.watch(inputs, SHORT)) == results(local.watch(inputs, SHORT))


def test_without_live_every_frame_is_answered_or_refused_as_in_process(client, local, tmp_path):
    pictures = [picture(1), b"not a picture", tmp_path / "absent", picture(2)]
    inputs = [Question(id=5, repeat=True), *(Frame(p, time) for time, p in enumerate(pictures))]
    events = results(client.watch(inputs, SHORT, live=False))
    assert events == results(local.watch(inputs, SHORT, live=False))
    assert [isinstance(event, Refused) for event in events] == [False, True, True, False]


def test_a_live_stream_follows_the_camera_until_its_question_is_cancelled(client):
    inputs = queue.SimpleQueue()
    with client.watch(iter(inputs.get, None), SHORT) as events:
        answers = (event for event in events if isinstance(event, Answer))
        inputs.put(Question(id=1, repeat=True))
        for time in range(200):
            inputs.put(Frame(picture(time), time))
        assert any(answer.time == 199 for answer in answers)
        inputs.put(Cancel(1))
        inputs.put(None)
        assert [(answer.question, answer.finish) for answer in answers] == [(1, "cancelled")]


def test_bad_requests_raise_what_they_do_in_process(client, local, tmp_path):
    (corrupt := tmp_path / "corrupt.png").write_bytes(encoded(picture(1))[:-30])
    for kind, ask in [
        (InputError, lambda engine: engine.describe([picture(1), corrupt])),
        (InputError, lambda engine: list(engine.chat([]))),
        (OptionError, lambda engine: engine.watch([], DescribeOptions(draft="eagle"))),
    ]:
        messages = set()
        for engine in (client, local):
            with pytest.raises(kind) as raised:
                ask(engine)
            messages.add(str(raised.value))
        assert len(messages) == 1


def test_a_path_from_a_client_is_never_opened(stub, tmp_path):
    (path := tmp_path / "secret.png").write_bytes(encoded(picture(1)))

    def ask(part):
        return list(stub.Chat(pb.ChatRequest(messages=[{"parts": [part]}], options={"max_tokens": 1})))

    assert ask({"text": str(path)})[-1].answer.encoded_tiles == 0
    with pytest.raises(grpc.RpcError, match="not a picture"):
        ask({"picture": {"encoded": bytes(path)}})


@pytest.mark.parametrize("acknowledge", [True, False])
def test_a_stock_client_may_send_everything_at_once(stub, acknowledge):
    frame = pb.WatchRequest(frame={"picture": {"encoded": encoded(picture(1))}})
    config = pb.WatchRequest(config={"options": {"max_tokens": 2}, "acknowledge": acknowledge})
    call = stub.Watch(iter([config, frame, frame, pb.WatchRequest(question={})]))
    kinds = [reply.WhichOneof("event") for reply in call]
    assert (kinds.count("taken"), kinds[-1]) == (2 * acknowledge, "answer")
    assert OPEN_KEY in dict(call.initial_metadata())


@pytest.mark.parametrize(
    "requests",
    [[], [{"question": {}}], [{"config": {}}] * 2, [{"config": {}}, {"frame": {"picture": {"raw": {}}}}]],
)
def test_a_malformed_stream_is_an_invalid_argument(stub, requests):
    with pytest.raises(grpc.RpcError) as raised:
        list(stub.Watch(pb.WatchRequest(**request) for request in requests))
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_idle_streams_hold_no_share_and_abandoned_ones_end(server, client):
    open_and_abandon(client.watch, VLM.max_calls + 1)
    eventually(lambda: metric(server, "streams")["vlm"] == 0)


def test_forms_and_probabilities_cross_the_wire(client, local):
    for form in (
        {"schema": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3}},
        {"choices": ["a", "a b", "c"]},
    ):
        options = DescribeOptions(**form, logprobs=0)
        ours, theirs = (each.describe(picture(1), options=options) for each in (local, client))
        assert (theirs.text, theirs.finish) == (ours.text, "end")
        assert "".join(token.token for token in theirs.logprobs) == ours.text
        assert [c.probability for c in theirs.choices] == pytest.approx(
            [c.probability for c in ours.choices], 1e-3
        )
    with pytest.raises(OptionError, match="uniqueItems"):
        client.describe(picture(1), options=DescribeOptions(schema={"type": "array", "uniqueItems": True}))


def test_the_command_reads_standard_input_for_a_server(server, local):
    file = encoded(picture(4))
    flags = ("--server", server.grpc_address, "--max-tokens", 12, "--format", "json")
    result = foretell("describe", "-", *flags, input=file, encoding=None)
    assert json.loads(result.stdout)["text"] == local.describe(file, options=SHORT).text
