"""What the experiments send, and how they look at the server."""

import contextlib
import io
import re
import subprocess
import sys
import threading
import wave
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx2
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from foretell import AudioFormat, Observation
from foretell.media.source import open_audio
from foretell.services import processes
from foretell.services.launcher import Server

ROOT = Path(__file__).resolve().parents[2]
PICTURE = ROOT / "docs" / "rollout.jpg"
PCM = AudioFormat(encoding="s16le")
SECOND = 32_000
"""Bytes."""


def sample(path: Path = ROOT / "examples" / "sample.ogg") -> bytes:
    with open_audio(path) as audio:
        return (np.frombuffer(b"".join(audio.chunks), "<f4").clip(-1, 1) * 32767).astype("<i2").tobytes()


def recordings(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in (".flac", ".ogg", ".opus", ".wav"))


def wav(pcm: bytes) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(pcm)
    return file.getvalue()


def observation(generator: np.random.Generator, **fields: object) -> Observation:
    pixels = generator.integers(0, 256, (224, 224, 3), dtype=np.uint8)
    return Observation({"front": pixels}, "open the drawer", [0.0, 0.6, 0.2, 1.0], **fields)


def replicas(server: Server, application: str) -> list[psutil.Process]:
    return named(server, f"ServeReplica:{application}")


@dataclass(frozen=True)
class Serving:
    """A `foretell serve` command that is ready."""

    pid: int
    grpc: str
    http: str

    def processes(self) -> list[psutil.Process]:
        return [launcher := psutil.Process(self.pid), *launcher.children(recursive=True)]


@contextlib.contextmanager
def serving(foretell: Path, *arguments: object) -> Iterator[Serving]:
    """`foretell` is the command of any checkout."""
    command = [foretell, "serve", *arguments, "--grpc-port", "0", "--http-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                if ready := re.match(r"Ready: gRPC on (\S+), HTTP on (\S+)", line):
                    break
                print(line, end="", file=sys.stderr)
            else:
                sys.exit(f"{foretell} did not start")
            threading.Thread(target=server.stderr.read, daemon=True).start()  # It logs each refusal.
            yield Serving(server.pid, ready[1], ready[2])
        finally:
            server.terminate()
            server.wait()


def processor_seconds(tree: Iterable[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in tree)


def named(server: Server, name: str) -> list[psutil.Process]:
    found = []
    for process in processes.members(server.pid):
        with contextlib.suppress(psutil.Error):
            found += [process] * " ".join(process.cmdline()).startswith(f"ray::{name}")
    return found


def megabytes(process: psutil.Process) -> float:
    """Without the pages of files, which the system may drop or share."""
    info = process.memory_info()
    return (info.rss - info.shared) / 1e6


def memory(server: Server) -> dict[str, float]:
    """Megabytes by process."""
    found: dict[str, float] = {}
    for process in processes.members(server.pid):
        with contextlib.suppress(psutil.Error, IndexError):
            title = Path(process.cmdline()[0].split()[0]).name.partition(".")[0]  # Ray adds a running method
            name = title.removeprefix("ray::").removeprefix("ServeReplica:")
            found[name] = found.get(name, 0) + megabytes(process)
    return found


def metric(server: Server, name: str) -> dict[str, float]:
    text = httpx2.get(f"http://{server.http_address}/metrics", trust_env=False).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {" ".join(s.labels.values()): s.value for s in samples if s.name == f"foretell_{name}"}
