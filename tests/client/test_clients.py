"""Both clients against a plain gRPC server that records what it is sent."""

import asyncio
import itertools
import queue
import signal
import socket
import subprocess
import sys
import threading

import grpc
import pytest

from foretell import (
    AsyncClient,
    AudioFormat,
    Client,
    Done,
    Flush,
    Flushed,
    HotWord,
    InputError,
    OptionError,
    Stats,
    TranscribeOptions,
    UnavailableError,
)
from foretell.api import wire
from foretell.client.protocols import AUDIO_MESSAGE_BYTES, TranscribeProtocol

PCM = AudioFormat(encoding="s16le")
DONE = Done(duration=0, stats=Stats())


def collect_blocking(address, *arguments, **options):
    with Client(address) as client:
        return list(client.stream(*arguments, **options))


def collect_async(address, *arguments, **options):
    async def run():
        async with AsyncClient(address) as client:
            return [event async for event in client.stream(*arguments, **options)]

    return asyncio.run(run())


def collect_async_from_async(address, chunks, *arguments, **options):
    async def produce():
        iterator = iter(chunks)
        while (chunk := await asyncio.to_thread(next, iterator, None)) is not None:
            yield chunk

    return collect_async(address, produce(), *arguments, **options)


@pytest.fixture(params=[collect_blocking, collect_async, collect_async_from_async])
def collect(request):
    return request.param


def test_bytes_flushes_and_offsets_arrive_in_order(speech_server, collect):
    chunks = [b"a", b"", b"bc", Flush(), bytes(range(256)) * 3000, Flush(), Flush(), bytearray(b"z")]
    size = 3 + 256 * 3000
    events = collect(speech_server.address, chunks, PCM, start_sample=10)
    assert events == [Flushed(time=3), Flushed(time=size), Flushed(time=size), DONE]
    assert b"".join(chunk.data for chunk in speech_server.audio) == b"abc" + chunks[4] + b"z"
    before = itertools.accumulate((len(chunk.data) for chunk in speech_server.audio[:-1]), initial=0)
    assert [chunk.start_sample for chunk in speech_server.audio] == [10 + size // 2 for size in before]
    assert max(len(chunk.data) for chunk in speech_server.audio) <= AUDIO_MESSAGE_BYTES


def test_options_arrive_whole(speech_server, collect):
    hot_words = (HotWord("Z\u00fcrich"), HotWord("3:30 train", 2.5))
    options = TranscribeOptions(hot_words=hot_words, beam=4, fusion_seconds=0, label_context=False)
    collect(speech_server.address, [b"ab"], PCM, options)
    assert wire.decode(TranscribeOptions, speech_server.config.options) == options


def test_a_containers_chunks_carry_no_offsets(speech_server, collect):
    collect(speech_server.address, [b"RIFF"])
    assert not speech_server.audio[0].HasField("start_sample")


def test_a_tiny_chunk_does_not_wait_for_the_next(speech_server, collect):
    def chunks():
        yield b"ab"
        assert speech_server.received_audio.wait(60)

    assert collect(speech_server.address, chunks(), PCM) == [DONE]


def test_queued_chunks_leave_as_one_message():
    protocol = TranscribeProtocol(PCM, TranscribeOptions(), live=True, start_sample=0)
    for chunk in [b"a"] * 100 + [Flush(), b"b"]:
        for piece in protocol.split(chunk):
            protocol.enqueue(piece)
    assert protocol.dequeue().audio.data == b"a" * 100
    assert protocol.dequeue().HasField("flush")
    assert protocol.dequeue().audio.start_sample == 50
    assert not protocol.has_request


def test_the_callers_own_exception_comes_out_unchanged(speech_server, collect):
    failure = ZeroDivisionError("mine")

    def chunks():
        yield b"ab"
        raise failure

    with pytest.raises(ZeroDivisionError) as raised:
        collect(speech_server.address, chunks(), PCM)
    assert raised.value is failure
    assert speech_server.ended.wait(60)


def test_audio_before_a_fault_in_the_input_is_still_sent(speech_server, collect):
    def chunks():
        yield from [bytes(AUDIO_MESSAGE_BYTES)] * 4
        raise InputError("truncated")

    with pytest.raises(InputError, match="truncated"):
        collect(speech_server.address, chunks(), PCM)
    assert sum(len(chunk.data) for chunk in speech_server.audio) == 4 * AUDIO_MESSAGE_BYTES


def test_a_chunk_of_the_wrong_type_is_named(speech_server, collect):
    with pytest.raises(InputError, match="not str"):
        collect(speech_server.address, ["text"], PCM)


def test_a_refused_stream_takes_no_chunk(speech_server, collect):
    chunks = iter([b"ab"])
    speech_server.faults = [(grpc.StatusCode.INVALID_ARGUMENT, "option", "no such drafter")]
    with pytest.raises(OptionError, match="no such drafter"):
        collect(speech_server.address, chunks, PCM, TranscribeOptions(draft="hybrid"))
    assert list(chunks) == [b"ab"]


def test_an_unreachable_server_is_named(collect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=address):
            collect(address, [b"ab"], PCM)


@pytest.mark.parametrize("address", ["", "localhost", "localhost:port", "http://localhost:1", "localhost:0"])
def test_a_bad_address_is_refused(address):
    with pytest.raises(OptionError, match="HOST:PORT"):
        Client(address)


def test_a_server_that_does_not_read_holds_the_caller_back_until_closed(speech_server):
    taken, released = [], threading.Event()
    speech_server.faults = ["never_reads"]

    def endless():
        try:
            while len(taken) < 1000:
                taken.append(1)
                yield bytes(1 << 20)
        finally:
            released.set()

    with Client(speech_server.address) as client:
        events = client.stream(endless(), PCM)
        threading.Timer(0.5, events.close).start()
        assert list(events) == []
        events.close()
        assert released.wait(60)
        assert speech_server.ended.wait(60)
    assert len(taken) < 100


@pytest.mark.parametrize("how", ["close", "cancel"])
def test_an_async_stream_can_be_stopped_from_another_task(speech_server, how):
    async def silent():
        await asyncio.Event().wait()
        yield b""

    async def run():
        async with AsyncClient(speech_server.address) as client, client.stream(silent(), PCM) as events:
            reader = asyncio.ensure_future(anext(events, "ended"))
            await asyncio.sleep(0.05)
            if how == "close":
                await events.close()
                assert await reader == "ended"
            else:
                reader.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await reader
            assert await asyncio.to_thread(speech_server.ended.wait, 60)

    asyncio.run(run())


def test_ctrl_c_interrupts_a_blocking_read_and_the_stream_can_go_on(speech_server):
    chunks = queue.SimpleQueue()
    with Client(speech_server.address) as client, client.stream(iter(chunks.get, None), PCM) as events:
        ctrl_c = threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            ctrl_c.start()
            next(events)
        chunks.put(None)
        assert list(events) == [DONE]


def test_a_stream_that_is_dropped_ends_its_call(speech_server):
    async def run():
        async with AsyncClient(speech_server.address) as client:
            await client.stream([b"ab"], PCM).__aenter__()
            assert await asyncio.to_thread(speech_server.ended.wait, 60)

    speech_server.faults = ["never_reads", "never_reads"]
    asyncio.run(run())
    speech_server.ended.clear()
    with Client(speech_server.address) as client:
        client.stream([b"ab"], PCM)
        assert speech_server.ended.wait(60)


def test_the_blocking_client_works_inside_an_event_loop(speech_server):
    async def run():
        return collect_blocking(speech_server.address, [b"ab"], PCM)

    assert asyncio.run(run()) == [DONE]


def test_only_a_replica_or_a_pipeline_imports_torch():
    code = """
import sys, foretell, foretell.cli.app
assert not {"grpc", "numpy", "PIL"} & set(sys.modules)
import foretell.services.launcher
[foretell.cli.app.import_command(name) for name in foretell.cli.app.COMMANDS]
foretell.Client, foretell.AsyncClient, foretell.RawFrame
assert not {"torch", "ray"} & set(sys.modules)
import foretell.services.runtime.driver, foretell.services.edge.application
import foretell.services.apps.asr, foretell.services.apps.vla, foretell.services.apps.vlm
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
