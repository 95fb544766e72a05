"""Measure what serving costs apart from the model: `python -m benchmarks.transport`.

The audio is silence, so the pipeline runs only its voice detector.
"""

import queue
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import grpc
import psutil

from benchmarks.serving.inputs import processor_seconds
from foretell import AudioFormat, Client, Flush, ModelOptions, Transcriber
from foretell.api.v1 import speech_pb2 as pb
from foretell.api.v1.speech_pb2_grpc import SpeechServiceStub
from foretell.services import processes
from foretell.services.config import ServerOptions
from foretell.services.launcher import launch

SECONDS = 8
MODEL = ModelOptions(model="openai/whisper-base")


def cores(tree: list[psutil.Process], work: Callable[[], object]) -> float:
    """The share of one core that the processes use while `work` runs."""
    before, began = processor_seconds(tree), time.monotonic()
    work()
    return (processor_seconds(tree) - before) / (time.monotonic() - began)


def frames(milliseconds: int) -> Iterator[pb.StreamTranscribeRequest]:
    yield pb.StreamTranscribeRequest(
        config=pb.StreamConfig(format=pb.AudioFormat(encoding=pb.ENCODING_S16LE))
    )
    for _ in range(SECONDS * 1000 // milliseconds):
        time.sleep(milliseconds / 1000)
        yield pb.StreamTranscribeRequest(audio=pb.AudioChunk(data=bytes(32 * milliseconds)))


def play(stub: SpeechServiceStub, milliseconds: int) -> None:
    list(stub.StreamTranscribe(frames(milliseconds)))


def flush_milliseconds(engine: Client | Transcriber) -> float:
    chunks: queue.SimpleQueue[bytes | Flush | None] = queue.SimpleQueue()
    times = []
    with engine.stream(iter(chunks.get, None), AudioFormat(encoding="s16le")) as events:
        for _ in range(SECONDS * 5):
            time.sleep(0.1)
            began = time.perf_counter()
            chunks.put(bytes(3200))
            chunks.put(Flush())
            next(events)
            times.append(time.perf_counter() - began)
    chunks.put(None)
    return statistics.median(times) * 1000


def main() -> None:
    with (
        launch(ServerOptions(grpc_port=0, http_port=0, model=MODEL)) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
        Client(server.grpc_address) as client,
        Transcriber(MODEL) as local,
    ):
        tree = processes.members(server.pid)
        stub = SpeechServiceStub(channel)
        print(f"last audio and flush to reply, over gRPC: {flush_milliseconds(client):.1f} ms")
        print(f"last audio and flush to reply, in process: {flush_milliseconds(local):.1f} ms")
        idle = cores(tree, lambda: time.sleep(SECONDS))
        print(f"idle: {idle:.3f} core")
        for size in (100, 20):
            busy = cores(tree, partial(play, stub, size))
            print(f"a stream of {size} ms frames: {busy - idle:.3f} core above idle")
        (replica,) = (process for process in tree if "ServeReplica:asr" in process.cmdline()[0])
        print(f"replica: {replica.memory_info().rss / 1e6:.0f} MB resident")


if __name__ == "__main__":
    main()
