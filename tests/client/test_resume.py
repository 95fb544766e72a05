"""Streams that lose their server, against a stand-in whose utterances are the runs between zero samples."""

import asyncio
import re
from dataclasses import replace

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretell import (
    AsyncClient,
    AudioFormat,
    Client,
    Done,
    Final,
    Flush,
    Flushed,
    SpeechStarted,
    Stats,
    TranscribeOptions,
    UnavailableError,
)
from foretell.api import wire
from foretell.api.events import Progress
from foretell.api.v1 import speech_pb2, speech_pb2_grpc
from foretell.api.wire import OPEN_KEY
from foretell.client import connection
from foretell.client.protocols import TranscribeProtocol
from tests.client.conftest import serve
from tests.client.test_clients import collect_async, collect_blocking

FORMAT = AudioFormat(encoding="mulaw", sample_rate=1000)
WORDS = [b"on", b"e two th", b"ree ", Flush(), b"fo", Flush(), b"ur five"]


def response(event):
    return wire.encode_oneof(speech_pb2.StreamTranscribeResponse, event)


def final(text, end, channel=0):
    span = {"start": (end - len(text)) / 1000, "end": end / 1000, "channel": channel}
    return Final(text=text, language="en", confidence=1, segments=(), words=(), stats=Stats(tokens=1), **span)


class FakeRecognizer:
    """One call. Each sample is a letter, and a space ends an utterance."""

    def __init__(self, config):
        self.position, self.word, self.tokens = config.start_sample, "", 0
        self.announces = config.options.speech_events

    def take(self, request):
        """None is the end of the input."""
        if request is not None and request.HasField("audio"):
            assert request.audio.start_sample == self.position
            for letter in request.audio.data.decode():
                yield from self.end() if letter == " " else ()
                self.position, self.word = self.position + 1, (self.word + letter).strip()
                if self.announces and len(self.word) == 1:
                    yield SpeechStarted(start=(self.position - 1) / 1000, end=self.position / 1000)
            return
        yield from self.end()
        time = self.position / 1000
        yield Done(duration=time, stats=Stats(tokens=self.tokens)) if request is None else Flushed(time=time)

    def end(self):
        word, self.word = self.word, ""
        self.tokens += bool(word)
        yield final(word, self.position) if word else Progress(self.position / 1000)


def unbroken_events(items, options=None):
    protocol = TranscribeProtocol(FORMAT, options or TranscribeOptions(), live=True, start_sample=7)
    return run_calls(protocol, items, [])


def run_calls(protocol, items, breaks):
    """Each of `breaks` is the replies that one call delivers before it dies."""
    for item in items:
        for piece in protocol.split(item):
            protocol.enqueue(piece)
    events = []
    for delivered in [*breaks, None]:
        recognizer, replies = FakeRecognizer(protocol.first_request().config), []
        while protocol.has_request:
            replies += recognizer.take(protocol.dequeue())
        replies += recognizer.take(None) if delivered is None else ()
        events += filter(None, (protocol.receive(response(reply)) for reply in replies[:delivered]))
        protocol.on_disconnect("gone")
    return events


@given(
    st.lists(st.just(Flush()) | st.text("ab ", min_size=1).map(str.encode), max_size=8),
    st.lists(st.integers(0, 4), max_size=4),
    st.builds(TranscribeOptions, speech_events=st.booleans()),
)
def test_wherever_a_call_breaks_the_events_are_those_of_an_unbroken_one(items, breaks, options):
    protocol = TranscribeProtocol(FORMAT, options, live=True, start_sample=7)
    assert run_calls(protocol, items, breaks) == unbroken_events(items, options)


def test_acknowledged_audio_is_dropped():
    protocol = TranscribeProtocol(FORMAT, TranscribeOptions(), live=True, start_sample=0)
    run_calls(protocol, [b"word" + b" " * 5000], [])
    assert len(protocol._audio) == 0


def test_a_resumed_call_is_given_the_latest_finals():
    protocol = TranscribeProtocol(FORMAT, TranscribeOptions(), live=True, start_sample=0)
    run_calls(protocol, [b"a b c d e f g h i j "], [])
    assert [final.text for final in protocol.first_request().config.earlier] == list("cdefghij")


def test_split_channels_resume_from_the_earliest_and_repeat_nothing():
    stereo = AudioFormat(encoding="mulaw", sample_rate=1000, channels=2)
    protocol = TranscribeProtocol(stereo, TranscribeOptions(split_channels=True), live=True, start_sample=0)
    protocol.enqueue(memoryview(bytes(200)))
    protocol.dequeue()
    for event in (Progress(0.01), final("left", 50)):
        protocol.receive(response(event))
    protocol.on_disconnect("gone")
    assert protocol.first_request().config.start_sample == 10
    again = [final("left", 51), final("right", 40, 1), final("more", 60)]
    assert [protocol.receive(response(event)) for event in again] == [None, *again[1:]]


class Flaky(speech_pb2_grpc.SpeechServiceServicer):
    def __init__(self):
        self.faults, self.calls = [], 0
        """For each next call: a status to refuse it with, the replies before it dies, or its last letters."""

    def StreamTranscribe(self, requests, context):
        self.calls += 1
        recognizer, fault = FakeRecognizer(next(requests).config), self.faults.pop(0) if self.faults else -1
        if isinstance(fault, grpc.StatusCode):
            context.abort(fault, "refused")
        context.send_initial_metadata(((OPEN_KEY, "1"),))
        if isinstance(fault, str):
            yield response(replace(final(fault, recognizer.position + len(fault)), interrupted=True))
            context.abort(grpc.StatusCode.UNAVAILABLE, "stopping")
        for request in (*requests, None):
            for event in recognizer.take(request):
                if (fault := fault - 1) == -1:
                    context.abort(grpc.StatusCode.UNAVAILABLE, "gone")
                yield response(event)


@pytest.fixture
def flaky(monkeypatch):
    monkeypatch.setattr(connection, "_INITIAL_BACKOFF", 0.001)
    yield from serve(Flaky(), speech_pb2_grpc.add_SpeechServiceServicer_to_server)


@pytest.mark.parametrize("collect", [collect_blocking, collect_async])
def test_both_clients_carry_on_through_deaths_and_refusals(flaky, collect):
    flaky.faults = [2, grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED, 0, 3, 2]
    assert collect(flaky.address, WORDS, FORMAT, start_sample=7) == unbroken_events(WORDS)
    assert flaky.calls == 7


@pytest.mark.parametrize("collect", [collect_blocking, collect_async])
@pytest.mark.parametrize(
    ("faults", "cause", "calls"),
    [([0] * 9, "gone", 6), ([1, grpc.StatusCode.UNIMPLEMENTED], "does not run", 2)],
)
def test_retries_stop_where_they_cannot_help(flaky, collect, faults, cause, calls):
    flaky.faults = list(faults)
    with pytest.raises(UnavailableError, match=re.escape(cause)):
        collect(flaky.address, WORDS, FORMAT)
    assert flaky.calls == calls


@pytest.mark.parametrize("collect", [collect_blocking, collect_async])
def test_a_word_that_draining_cut_is_sent_again_whole(flaky, collect):
    flaky.faults = ["on", grpc.StatusCode.UNAVAILABLE, 1, "t"]
    assert collect(flaky.address, WORDS, FORMAT, start_sample=7) == unbroken_events(WORDS)


@pytest.mark.parametrize("seconds", [0, 60])
def test_an_interrupted_final_comes_before_the_error_if_there_is_no_resuming(flaky, seconds):
    async def run():
        async with AsyncClient(flaky.address, resume_seconds=seconds) as client:
            events = client.stream(WORDS, FORMAT)
            assert await anext(events) == cut
            with pytest.raises(UnavailableError):
                await anext(events)

    cut, faults = replace(final("on", 2), interrupted=True), ["on", grpc.StatusCode.UNIMPLEMENTED]
    flaky.faults = list(faults)
    asyncio.run(run())
    flaky.faults = list(faults)
    with Client(flaky.address, resume_seconds=seconds) as client:
        events = client.stream(WORDS, FORMAT)
        assert next(events) == cut
        with pytest.raises(UnavailableError):
            next(events)
    assert flaky.calls == (4 if seconds else 2)


def test_resuming_can_be_turned_off(flaky):
    flaky.faults = [1]
    with Client(flaky.address, resume_seconds=0) as client, pytest.raises(UnavailableError, match="gone"):
        list(client.stream(WORDS, FORMAT))


def test_a_write_that_meets_the_end_of_a_call_hides_neither_its_status_nor_its_last_reply(flaky):
    async def run():
        async with AsyncClient(flaky.address, resume_seconds=0) as client:
            for _ in range(200):
                events = client.stream([bytes(1 << 16)] * 64, FORMAT)
                assert (await anext(events)).text == "on"
                with pytest.raises(UnavailableError, match="stopping"):
                    await anext(events)

    flaky.faults = ["on"] * 200
    asyncio.run(run())
