"""Something fails in mid-utterance, and each transcript is set beside an undisturbed one."""

import contextlib
import queue
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import median
from unittest import mock

import httpx2
import numpy as np

from benchmarks.serving import inputs
from foretell import Client, Done, Event, Final, ModelOptions, Observation, Partial
from foretell.client.load import playlist
from foretell.services import processes
from foretell.services.config import Limits, Scaling, ServerOptions, select_applications
from foretell.services.launcher import Server, launch

_CLIPS = 3


def _finals(events: Iterable[Event]) -> list[tuple[str, float, float]]:
    return [
        (event.text, event.start, event.end) for event in events if isinstance(event, Final) and event.text
    ]


class Trials:
    def __init__(self, recordings: Sequence[Path]) -> None:
        self._recordings, self._generator = recordings, random.Random(0)

    def run(self, name: str, address: str, fault: Callable[[], object], runs: int = 1) -> None:
        with Client(address, resume_seconds=120) as client:
            same, outages = zip(*(self._trial(client, fault) for _ in range(runs)), strict=True)
        print(
            f"{name}: {sum(same)} of {runs} transcripts are whole, with the same text and times; "
            f"the next final after {median(outages):.1f} s (worst {max(outages):.1f})",
            flush=True,
        )

    def _trial(self, client: Client, fault: Callable[[], object]) -> tuple[bool, float]:
        generator = self._generator
        audio = bytes(inputs.SECOND).join(map(inputs.sample, generator.sample(self._recordings, _CLIPS)))
        expected, chunks = _finals(client.stream([audio], inputs.PCM)), queue.SimpleQueue()
        _, start, end = generator.choice([final for final in expected if final[2] - final[1] > 2.5])
        cut, seen = 2 * round(16000 * generator.uniform(start + 1.5, end - 0.5)), []
        with client.stream(iter(chunks.get, None), inputs.PCM) as events:
            chunks.put(audio[: cut - inputs.SECOND // 2])
            while len(_finals(seen)) < sum(final[2] <= start for final in expected):
                seen.append(next(events))
            chunks.put(audio[cut - inputs.SECOND // 2 : cut])
            while not (seen and isinstance(seen[-1], Partial) and seen[-1].end > start):
                seen.append(next(events))
            began = time.monotonic()
            fault()
            chunks.put(audio[cut:])
            chunks.put(None)
            seen.append(next(event for event in events if not isinstance(event, Partial)))
            outage = time.monotonic() - began
            seen += events
        whole = isinstance(seen[-1], Done) and seen[-1].duration == len(audio) / inputs.SECOND
        if _finals(seen) != expected:
            print(f"  instead of {[f for f in expected if f not in _finals(seen)]}")
            print(f"  came {[f for f in _finals(seen) if f not in expected]}")
        return whole and _finals(seen) == expected, outage


def kills(server: Server, recordings: Sequence[Path], runs: int) -> None:
    Trials(recordings).run(
        "The replica is killed", server.grpc_address, lambda: inputs.replicas(server, "asr")[0].kill(), runs
    )


@contextlib.contextmanager
def cable(address: str) -> Iterator[tuple[str, Callable[[], None]]]:
    """Another address for a server, and a way to cut the connections that go through it."""
    ends: list[socket.socket] = []

    def carry(source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                target.sendall(data)

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(address.split(":"))
                ends.extend(pair)
                for direction in (pair, pair[::-1]):
                    threading.Thread(target=carry, args=direction, daemon=True).start()

    def cut() -> None:
        while ends:
            with contextlib.suppress(OSError):
                ends.pop().shutdown(socket.SHUT_RDWR)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}", cut
        finally:
            ends.append(listener)
            cut()


def measure(recordings: Sequence[Path], model: ModelOptions) -> None:
    """It starts servers of its own."""
    trials = Trials(recordings)
    options = ServerOptions(grpc_port=0, http_port=0, model=model, limits=Limits(drain_seconds=1))
    for experiment in (_restarts, _robot, _scale_down, _full_disk):
        experiment(trials, options)


def _restarts(trials: Trials, options: ServerOptions) -> None:
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(launch(options))
        options = replace(options, grpc_port=int(server.grpc_address.split(":")[1]))

        def restart(stop: Callable[[], object]) -> None:
            nonlocal server
            stop()
            stack.close()
            server = stack.enter_context(launch(options))

        with cable(server.grpc_address) as (address, cut):
            trials.run("The connection drops", address, cut, 3)
        for name, fault in {
            "The front door is killed": lambda: inputs.replicas(server, "edge")[0].kill(),
            "Serve's controller is killed": lambda: inputs.named(server, "ServeController")[0].kill(),
            "The server is killed and started": lambda: restart(lambda: processes.kill_session(server.pid)),
            "The server is drained and started": lambda: restart(server.drain),
        }.items():
            trials.run(name, server.grpc_address, fault)


def _robot(_: Trials, options: ServerOptions) -> None:
    generator, statuses = np.random.default_rng(0), []

    def observations() -> Iterator[Observation]:
        for step in range(300):
            if step == 20:
                inputs.replicas(server, "vla")[0].kill()
            yield inputs.observation(generator, step=step)
            time.sleep(0.1)

    with (
        launch(replace(options, applications=select_applications(["vla"]), model=ModelOptions())) as server,
        Client(server.grpc_address) as client,
    ):
        statuses = [chunk.status for chunk in client.control(observations())]
    runs = ", ".join(f"{len([*run])} {status}" for status, run in groupby(statuses))
    print(f"A robot's replica is killed, among 300 observations at 10 Hz: {runs}", flush=True)


def _scale_down(trials: Trials, options: ServerOptions) -> None:
    """A speaker fills the first replica and calls for a second. The trial's own stream then goes there."""
    scaling = Scaling(max_replicas=2, max_streams=1, target_load=0.99, upscale_seconds=0, downscale_seconds=0)

    def until(count: int) -> None:
        while len(inputs.replicas(server, "asr")) != count:
            time.sleep(0.2)

    def speech() -> Iterator[bytes]:
        for message in playlist.messages([inputs.sample()], 3600, 0):
            time.sleep(0.1)
            yield message

    def shrink() -> None:
        speaker.close()
        until(1)

    with (
        launch(replace(options, scaling={"asr": scaling})) as server,
        Client(server.grpc_address) as client,
        contextlib.ExitStack() as speaker,
    ):
        speaker.enter_context(client.stream(speech(), inputs.PCM))
        until(2)
        time.sleep(20)  # to load its model
        trials.run("A second replica is scaled down", server.grpc_address, shrink)
        print(f"  calls: {inputs.metric(server, 'calls_total')}")


def _full_disk(trials: Trials, options: ServerOptions) -> None:
    """The temporary folder is a small file system. Mounting one needs root, or `unshare -rm`."""

    def fill() -> None:
        with contextlib.suppress(OSError), Path(folder, "filler").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(1 << 16))
        time.sleep(30)  # for Ray to notice

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="", dir="/tmp"))
        if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "none", folder]).returncode:
            sys.exit("A full disk was not tried: run this under `unshare -rm`")
        stack.callback(subprocess.run, ["umount", "--lazy", folder])
        stack.enter_context(mock.patch.object(tempfile, "tempdir", folder))
        stack.enter_context(mock.patch.dict("os.environ", TMPDIR=folder))
        server = stack.enter_context(launch(options))
        trials.run("The disk fills", server.grpc_address, fill)
        with httpx2.Client(base_url=f"http://{server.http_address}", trust_env=False, timeout=60) as http:
            codes = Counter(
                http.post("/v1/audio/transcriptions", files={"file": inputs.wav(pcm)}).status_code
                for pcm in (inputs.sample(), bytes(8 << 20), inputs.sample())
            )
        print(f"  two small uploads and a large one: {dict(codes)}")
        trials.run(
            "  and then the replica is killed", server.grpc_address, inputs.replicas(server, "asr")[0].kill
        )
        server.poll()
