"""Speech recognition over gRPC, with the real model."""

import asyncio
import contextlib
import io
import queue
from concurrent.futures import ThreadPoolExecutor

import av
import grpc
import pytest

from foretell import (
    AsyncClient,
    AudioFormat,
    Client,
    Done,
    Final,
    Flush,
    Flushed,
    InputError,
    OptionError,
    Partial,
    TranscribeOptions,
    Transcript,
)
from foretell.api import wire
from foretell.api.v1 import speech_pb2 as pb
from foretell.api.v1.speech_pb2_grpc import SpeechServiceStub
from tests.services.harness import MODEL
from tests.speech import PCM, SAMPLE, SENTENCES, cut, load, pcm, spoken, wav

FIRST = 3.6
"""Seconds that hold the first sentence and the pause after it."""


@pytest.fixture
def client(server):
    with Client(server.grpc_address) as client:
        yield client


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield SpeechServiceStub(channel)


@pytest.fixture(scope="module")
def local():
    return load(MODEL.model, MODEL.precision)


@pytest.fixture(scope="module")
def whole(local):
    """The sample's live finals, in process."""
    return finals(local.stream([pcm()], PCM))


@pytest.fixture(scope="module")
def first(local):
    """Those of its first sentence alone."""
    found = finals(local.stream([pcm(end=FIRST)], PCM))
    assert [spoken(text) for text, _, _ in found] == [spoken(SENTENCES[0])]
    return found


def finals(events):
    return [(e.text, e.start, e.end) for e in events if isinstance(e, Final) and e.text]


def words(events):
    return spoken(*(text for text, _, _ in finals(events)))


def raw_stream(stub, chunks, audio_format=PCM):
    """One message for each chunk, which Foretell's clients would coalesce."""
    requests = [pb.StreamTranscribeRequest(config={"format": wire.encode(pb.AudioFormat, audio_format)})]
    requests += [pb.StreamTranscribeRequest(audio={"data": chunk}) for chunk in chunks]
    return [wire.decode_oneof(reply) for reply in stub.StreamTranscribe(iter(requests))]


@contextlib.contextmanager
def fed(client, **options):
    """A stream, and a function that gives it a chunk; None ends the audio."""
    chunks = queue.SimpleQueue()
    try:
        with client.stream(iter(chunks.get, None), PCM, **options) as events:
            yield chunks.put, events
    finally:
        chunks.put(None)


def until(events, kind):
    taken = [next(events)]
    while not isinstance(taken[-1], kind):
        taken.append(next(events))
    return taken


def test_files_give_the_in_process_result(server, client, stub, local):
    options = TranscribeOptions(words=True)

    async def transcribe():
        async with AsyncClient(server.grpc_address) as client:
            return await client.transcribe(SAMPLE, options)

    def essence(transcript):
        timed = [(w.word, w.start, w.end) for w in transcript.words]
        timed += [(s.text, s.start, s.end) for s in transcript.segments]
        return transcript.text, transcript.language, transcript.duration, timed

    expected = local.transcribe(SAMPLE, options)
    assert spoken(*(word.word for word in expected.words)) == spoken(*SENTENCES)
    unary = stub.Transcribe(pb.TranscribeRequest(audio=SAMPLE.read_bytes(), options={"words": True}))
    for result in (
        client.transcribe(SAMPLE, options),
        asyncio.run(transcribe()),
        wire.decode(Transcript, unary),
    ):
        assert essence(result) == essence(expected)


def test_live_streams_give_the_in_process_finals(server, client, whole):
    async def stream():
        async with AsyncClient(server.grpc_address) as client:
            return [event async for event in client.stream(cut(pcm(), 3200), PCM)]

    assert [spoken(text) for text, _, _ in whole] == [spoken(sentence) for sentence in SENTENCES]
    assert finals(client.stream([pcm()], PCM)) == whole
    assert finals(asyncio.run(stream())) == whole


@pytest.mark.parametrize("size", [1, 3, 321])
def test_samples_may_be_split_between_messages(stub, client, first, size):
    audio = pcm(end=FIRST)
    # A message for each byte of the whole clip would take minutes.
    assert finals(raw_stream(stub, [audio[:16001], *cut(audio[16001:18000], size), audio[18000:]])) == first
    assert finals(client.stream(cut(audio, size), PCM)) == first


def test_webm_in_pieces_and_without_its_first(stub):
    file = io.BytesIO()
    with av.open(SAMPLE) as source, av.open(file, "w", "webm", options={"live": "1"}) as target:
        track = target.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = track
                target.mux(packet)
    pieces = cut(file.getvalue(), len(file.getvalue()) // 46)  # about 250 ms each
    assert words(raw_stream(stub, pieces, AudioFormat())) == spoken(*SENTENCES)
    with pytest.raises(grpc.RpcError) as raised:
        raw_stream(stub, pieces[1:], AudioFormat())
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_wav_in_pieces(stub, first):
    in_pieces = raw_stream(stub, cut(wav(pcm(end=FIRST)), 1024), AudioFormat())
    assert finals(in_pieces) == first


@pytest.mark.parametrize("law", ["mulaw", "alaw"])
def test_telephone_audio(stub, law):
    file = io.BytesIO()
    with av.open(io.BytesIO(wav(pcm(end=FIRST)))) as source, av.open(file, "w", law) as target:
        track = target.add_stream(f"pcm_{law}", 8000, layout="mono")
        for frame in (*source.decode(), None):
            target.mux(track.encode(frame))
    events = raw_stream(stub, [file.getvalue()], AudioFormat(encoding=law, sample_rate=8000))
    assert words(events)[:3] == ["the", "morning", "train"]


def test_a_container_cannot_make_the_server_open_a_file(stub, client):
    playlist = f"ffconcat version 1.0\nfile '{SAMPLE}'\n".encode()
    with pytest.raises(InputError, match="playlist"):
        list(client.stream([playlist]))
    with pytest.raises(grpc.RpcError) as raised:
        stub.Transcribe(pb.TranscribeRequest(audio=playlist))
    assert "playlist" in raised.value.details()


def test_interleaved_streams_equal_their_solo_results(client, first):
    audio = pcm(end=FIRST)
    with fed(client) as (say, speech), fed(client) as (hush, silence):
        for chunk in cut(audio, 3200):
            say(chunk)
            hush(bytes(len(chunk)))
        say(None)
        hush(None)
        assert finals(speech) == first
        assert [type(event) for event in silence] == [Done]


def test_a_flush_in_mid_speech_gives_a_final_and_the_stream_goes_on(client):
    with fed(client) as (put, events):
        put(pcm(end=2.0))
        partial = until(events, Partial)[-1]
        assert spoken(partial.settled + partial.tentative)[:1] == ["the"]
        put(Flush())
        before = until(events, Flushed)
        assert words(before)[:3] == ["the", "morning", "train"]
        assert before[-1].time == 2.0
        put(pcm(start=2.0))
        put(None)
        after = finals(events)
    assert after[0][1] >= finals(before)[-1][2]
    assert [spoken(text) for text, _, _ in after[-2:]] == [spoken(sentence) for sentence in SENTENCES[1:]]


def test_a_dropped_stream_resumes_without_gap_or_duplicate(client, whole):
    with fed(client) as (put, events):
        put(pcm(end=5.0))
        before = finals(until(events, Final))
    resume = before[-1][2]
    after = finals(client.stream([pcm(start=resume)], PCM, start_sample=round(resume * 16000)))
    assert [spoken(text) for text, _, _ in before + after] == [spoken(text) for text, _, _ in whole]
    for (_, *times), (_, *expected) in zip(before + after, whole, strict=True):
        assert times == pytest.approx(expected, abs=0.15)


def test_bad_concurrent_calls_harm_no_stream(client, whole):
    def drop():
        with fed(client) as (put, events):
            put(pcm(end=2.0))
            until(events, Partial)

    def flush_first():
        events = list(client.stream([Flush(), pcm(end=FIRST)], PCM))
        assert events[0] == Flushed(time=0)
        assert words(events) == spoken(SENTENCES[0])

    def refused(chunks, audio_format, cause):
        with pytest.raises(InputError, match=cause):
            list(client.stream(chunks, audio_format))

    with fed(client) as (put, events), ThreadPoolExecutor() as pool:
        put(pcm(end=5.0))
        neighbours = [
            pool.submit(drop),
            pool.submit(flush_first),
            pool.submit(refused, [], AudioFormat(), "empty"),
            pool.submit(refused, [b"not audio " * 1000], AudioFormat(), "not audio"),
            pool.submit(refused, [wav(bytes(64000))[:32000]], AudioFormat(), "truncated"),
            pool.submit(refused, [b"\xff" * 6400], AudioFormat(encoding="f32le"), "NaN"),
        ]
        for neighbour in neighbours:
            neighbour.result()
        put(pcm(start=5.0))
        put(None)
        assert finals(events) == whole


def test_idle_and_muted_streams_keep_no_caller_out_and_are_served_when_they_speak(client, first):
    with contextlib.ExitStack() as stack:
        resting = [stack.enter_context(fed(client)) for _ in range(12)]
        put, events = resting[0]
        put(bytes(32000))
        assert finals(client.stream([pcm(end=FIRST)], PCM)) == first
        put(pcm(end=FIRST))
        put(None)
        assert words(events) == spoken(SENTENCES[0])


def test_bad_options_are_refused_as_the_stream_opens(client):
    with pytest.raises(OptionError, match="tlh"):
        client.stream([], PCM, TranscribeOptions(languages=("tlh",)))


RAW = {"config": {"format": {"encoding": pb.ENCODING_S16LE}, "start_sample": 10}}


@pytest.mark.parametrize(
    ("requests", "cause"),
    [
        ([], "config"),
        ([{"audio": {"data": b"ab"}}], "config"),
        ([RAW, RAW], "audio or a flush"),
        ([RAW, {}], "audio or a flush"),
        ([RAW, {"audio": {"data": b"abcd", "start_sample": 10}}, {"audio": {"start_sample": 13}}], "gap"),
        ([RAW, {"audio": {"data": b"abcd"}}, {"audio": {"start_sample": 11}}], "overlap"),
        ([{"config": {}}, {"audio": {"start_sample": 0}}], "raw encoding"),
        ([{"config": {"mode": 9}}], "mode"),
    ],
)
def test_protocol_faults_are_named(stub, requests, cause):
    with pytest.raises(grpc.RpcError) as raised:
        list(stub.StreamTranscribe(pb.StreamTranscribeRequest(**request) for request in requests))
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert cause in raised.value.details()


@pytest.mark.parametrize("audio", [b"", b"not audio " * 100])
def test_a_bad_file_is_refused(stub, audio):
    with pytest.raises(grpc.RpcError) as raised:
        stub.Transcribe(pb.TranscribeRequest(audio=audio))
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT
