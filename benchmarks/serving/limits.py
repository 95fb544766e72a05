"""Input past each limit, and ten times the usual below it, with every process's memory capped."""

import contextlib
import io
import resource
import socket
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import grpc
import httpx2
import numpy as np
from PIL import Image
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from benchmarks.serving import inputs
from foretell import Client, DescribeOptions, ForetellError, Message, Observation, TranscribeOptions
from foretell.api.v1 import speech_pb2
from foretell.services import processes
from foretell.services.launcher import Server

_ROOM = 512 << 20  # of data segment, above what each process has at the start
_MIB = 1 << 20


def _huge_png() -> bytes:
    """A few bytes that claim 400 megapixels."""
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    data = file.getvalue()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def _timed(work: Callable[[], object]) -> tuple[float, object]:
    began = time.perf_counter()
    try:
        result = work()
    except grpc.RpcError as error:
        result = f"{error.code().name}: {error.details()}"
    except (ForetellError, ConnectionClosed) as error:
        result = error
    return time.perf_counter() - began, result


def measure(server: Server, flood_seconds: float) -> None:
    before = processes.members(server.pid)
    for process in before:
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + _ROOM,) * 2)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(Client(server.grpc_address, resume_seconds=0))
        channel = stack.enter_context(grpc.insecure_channel(server.grpc_address))
        http = stack.enter_context(
            httpx2.Client(base_url=f"http://{server.http_address}", trust_env=False, timeout=60)
        )
        _refusals(server, client, channel, http)
        _floods(server, client, flood_seconds / 6)
        _growth(client)
        _neighbours(client)
    print(f"Processes that ended: {sum(not process.is_running() for process in before)}")


def _refusals(server: Server, client: Client, channel: grpc.Channel, http: httpx2.Client) -> None:
    def raw(method: str, data: bytes) -> object:
        return channel.unary_unary(f"/foretell.v1.{method}")(data)

    def post(path: str, content: object) -> str:
        reply = http.post(path, content=content)
        return f"{reply.status_code}: {reply.json()['error']['message']}"

    def announce(size: int) -> bytes:
        with socket.create_connection(server.http_address.split(":")) as connection:
            connection.sendall(
                b"POST /v1/audio/transcriptions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % size
            )
            return connection.recv(12)

    def over_socket(data: bytes) -> object:
        with connect(f"ws://{server.http_address}", proxy=None, compression=None) as link:
            link.recv()
            link.send(data)
            return link.recv()

    long_prompt = speech_pb2.TranscribeRequest(options={"prompt": "a " * (8 * _MIB)}).SerializeToString()
    for name, work in {
        "A gRPC message of 33 MiB": lambda: raw("SpeechService/Transcribe", bytes(33 * _MIB)),
        "15 million empty turns in one message": lambda: raw("VisionService/Chat", b"\n\0" * (15 * _MIB)),
        "A JSON body of 64 MiB, with no length": lambda: post("/act", (bytes(_MIB) for _ in range(64))),
        "10 million empty JSON lists": lambda: post(
            "/v1/chat/completions", b"[" + b"[]," * (10 * _MIB) + b"0]"
        ),
        "An upload of 2 GiB": lambda: announce(2 << 30),
        "A WebSocket message of 33 MiB": lambda: over_socket(bytes(33 * _MIB)),
        "30 million empty msgpack lists": lambda: over_socket(
            b"\xdd" + struct.pack(">I", 30 * _MIB) + b"\x90" * (30 * _MIB)
        ),
        "400 megapixels, to describe": lambda: client.describe(_huge_png()),
        "400 megapixels, to act on": lambda: client.act(
            Observation({"front": _huge_png()}, "open the drawer", [0] * 4)
        ),
        "A speech prompt of 16 MiB": lambda: raw("SpeechService/Transcribe", long_prompt),
        "A question of 16 MiB": lambda: client.describe(inputs.PICTURE, "a " * (8 * _MIB)),
        "16 MiB to speak at once": lambda: post(
            "/v1/audio/speech", b'{"input": "' + b"Open. " * (8 * _MIB // 3) + b'"}'
        ),
    }.items():
        seconds, result = _timed(work)
        print(f"{name}: {seconds:.2f} s, {str(result)[:110]}", flush=True)


def _floods(server: Server, client: Client, step: float) -> None:
    def endless(piece: object) -> Iterator[object]:
        while True:
            yield piece

    for name, start in {
        "audio": lambda: client.stream(endless(inputs.sample()), inputs.PCM),
        "text to speak": lambda: client.speak(endless("The door is open. " * 1000)),
    }.items():
        sizes = [sum(inputs.memory(server).values())]
        with start():
            for _ in range(6):
                time.sleep(step)
                sizes.append(sum(inputs.memory(server).values()))
        print(f"Endless {name}, never read: {np.diff(sizes).round().tolist()} MB more in each {step:g} s")


def _growth(client: Client) -> None:
    generator, sample = np.random.default_rng(0), inputs.sample()

    def picture(times: int) -> bytes:
        side = round(1000 * times**0.5)
        Image.open(inputs.PICTURE).rotate(generator.uniform(0, 9)).resize((side, side)).save(
            file := io.BytesIO(), "JPEG"
        )
        return file.getvalue()

    short = DescribeOptions(max_tokens=1)
    for name, make, work in (
        (
            "Audio, from 11 s",
            lambda n: inputs.wav(sample * n),
            lambda data: client.transcribe(data, TranscribeOptions()),
        ),
        ("Pixels, from 1 million", picture, lambda data: client.describe(data, options=short)),
        (
            "A question, from 50 words",
            lambda n: " ".join(generator.choice(["red", "door", "open", "the"], 50 * n)),
            lambda text: client.describe(inputs.PICTURE, text, short),
        ),
        (
            "Text to speak, from 1 sentence",
            lambda n: "The left door is open. " * n,
            lambda text: list(client.speak(text)),
        ),
    ):
        usual, tenfold = (median(_timed(partial(work, make(n)))[0] for _ in range(3)) for n in (1, 10))
        print(f"{name}: {usual:.2f} s, and {tenfold / usual:.1f}x that for ten times as much", flush=True)


def _neighbours(client: Client) -> None:
    def delays() -> str:
        seconds = [_timed(partial(client.act, observation))[0] for _ in range(40)]
        return f"median {1000 * median(seconds):.0f} ms, worst {1000 * max(seconds):.0f} ms"

    observation = inputs.observation(np.random.default_rng(0))
    print(f"A robot's calls alone: {delays()}")
    with client.chat(
        [Message("user", (inputs.PICTURE, "Describe it in detail."))], DescribeOptions(tiles=16)
    ):
        print(f"During a description of 16 tiles: {delays()}")
