"""Two nodes in network namespaces that have no route out. Streams run on both, and the worker is killed.

python -m benchmarks.serving.cluster prints JSON. It needs Linux, with unshare, nsenter, ip and ss.
"""

import argparse
import contextlib
import json
import os
import queue
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil

from foretell import AudioFormat, Client, Final, Partial, UnavailableError
from foretell.media.source import open_audio

ROOT = Path(__file__).resolve().parents[2]
UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]

_HEAD, _WORKER = "10.99.0.1", "10.99.0.2"
_FORETELL = [sys.executable, "-m", "foretell"]
_FORMAT, _CUT = AudioFormat(encoding="f32le"), 4 * 16000 * 6  # within the sample's second sentence
_STREAMS = 4
# Both replicas have the same room, whatever each makes of its own speed.
_CONFIG = (
    '[asr]\nmodel = "{model}"\nthreads = 1\nreplicas = 2\nmax_streams = 4\n[limits]\ndelay_seconds = 600\n'
)
_INSIDE = "FORETELL_IN_NAMESPACE"


def _run(*command: object, **options: object) -> None:
    subprocess.run([*map(str, command)], check=True, stdout=sys.stderr, **options)


@contextlib.contextmanager
def _process(*command: object, until: str) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(
        [*map(str, command)], stderr=subprocess.PIPE, stdout=sys.stderr, text=True
    ) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if line.startswith(until):
                    break
            else:
                raise RuntimeError(f"{command} ended")
            yield process
        finally:
            process.send_signal(signal.SIGINT)


def _network(stack: contextlib.ExitStack) -> list[str]:
    """Joins a new namespace to this one, and returns the way into it."""
    holder = stack.enter_context(
        _process("unshare", "--net", "sh", "-c", "echo up >&2; exec sleep 3600", until="up")
    )
    stack.callback(holder.kill)  # In a shell's background job, it would ignore SIGINT.
    enter = ["nsenter", "--target", str(holder.pid), "--net"]
    _run("ip", "link", "add", "near", "type", "veth", "peer", "name", "far", "netns", holder.pid)
    for prefix, link, ip in (([], "near", _HEAD), (enter, "far", _WORKER)):
        _run(
            *prefix, "sh", "-ec", f"ip addr add {ip}/24 dev {link}; ip link set {link} up; ip link set lo up"
        )
    return enter


def _replica(node: subprocess.Popen) -> psutil.Process | None:
    for process in psutil.Process(node.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "ServeReplica:asr" in " ".join(process.cmdline()):
                return process
    return None


def _exposed(enter: list[str]) -> dict[int, str]:
    """The ports beyond loopback, and their programs."""
    lines = subprocess.run([*enter, "ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout
    found = re.findall(r'^(?:\S+\s+){3}(\S+):(\d+)\s.*?"([^"]+)"', lines, re.MULTILINE)
    return {int(port): program for ip, port, program in found if "127.0.0.1" not in ip}


def _admits_strangers() -> bool:
    """Whether the head answers without the token."""
    with grpc.insecure_channel(f"{_HEAD}:6379", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")(b"", timeout=30)
        except grpc.RpcError as error:
            return error.code() is not grpc.StatusCode.UNAUTHENTICATED
    return True


def _finals(events: list[object]) -> list[tuple[str, float, float]]:
    return [(event.text, event.start, event.end) for event in events if isinstance(event, Final)]


def _experiment(model: str, deploy: str, stack: contextlib.ExitStack) -> dict[str, object]:
    os.chdir(stack.enter_context(tempfile.TemporaryDirectory()))
    Path("token").write_text(secrets.token_hex(32))
    Path("foretell.toml").write_text(_CONFIG.format(model=model))
    enter, node = (
        _network(stack),
        [*_FORETELL, "node", f"{_HEAD}:6379", "--token-file", "token", "--cpus", "1"],
    )
    head = stack.enter_context(
        _process(*node, *["--dashboard-port", "8265"] * (deploy == "serve"), until="Ready")
    )
    worker = stack.enter_context(_process(*enter, *node, "--worker", _WORKER, until="Ready"))
    if deploy == "serve":
        variables = {
            **os.environ,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(Path("token").absolute()),
        }
        _run(Path(sys.executable).with_name("serve"), "deploy", ROOT / "deploy" / "serve.yaml", env=variables)
        for process in (head, worker):
            next(
                line
                for line in process.stderr
                if print(line, end="", file=sys.stderr) or line.startswith("asr:")
            )
    else:
        cluster = ["--cluster", f"{_HEAD}:6379", "--token-file", "token", "--config", "foretell.toml"]
        stack.enter_context(_process(*_FORETELL, "serve", *cluster, until="Ready"))
    with open_audio(ROOT / "examples" / "sample.ogg") as audio:
        data = b"".join(audio.chunks)

    client = stack.enter_context(Client(resume_seconds=120))
    for attempt in range(60):
        with contextlib.suppress(*[UnavailableError] * (attempt < 59)):
            expected = _finals(list(client.stream([data], _FORMAT)))
            break
        time.sleep(1)
    result: dict[str, object] = {
        "exposed": {**_exposed([]), **_exposed(enter)},
        "strangers": _admits_strangers(),
    }
    replicas = {"head": _replica(head), "worker": _replica(worker)}
    threads = {name: replica.num_threads() for name, replica in replicas.items()}

    def start() -> tuple[queue.SimpleQueue, Iterator[object], list[object]]:
        (chunks := queue.SimpleQueue()).put(data[:_CUT])
        events, seen = stack.enter_context(client.stream(iter(chunks.get, None), _FORMAT)), []
        while not (_finals(seen) and isinstance(seen[-1], Partial)):
            seen.append(next(events))
            if isinstance(seen[-1], Final):
                chunks.put(data[_CUT : _CUT + 32000])
        return chunks, events, seen

    streams = [start() for _ in range(_STREAMS)]
    # A call has three threads.
    result["streams"] = {
        name: round((replica.num_threads() - threads[name]) / 3) for name, replica in replicas.items()
    }
    began = time.monotonic()
    if deploy == "serve":
        for process in psutil.Process(worker.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
    else:
        worker.terminate()
        result["worker_status"] = worker.wait()

    def finish(chunks: queue.SimpleQueue, events: Iterator[object], seen: list[object]) -> list:
        for chunk in (data[_CUT + 32000 :], None):
            chunks.put(chunk)
        return _finals([*seen, *events])

    with ThreadPoolExecutor(_STREAMS) as pool:
        results = [*pool.map(finish, *zip(*streams, strict=True))]
    return result | {"expected": expected, "results": results, "seconds": round(time.monotonic() - began, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.cluster", description=__doc__)
    parser.add_argument("--model", default="openai/whisper-base", help="It must be cached already.")
    parser.add_argument(
        "--deploy",
        choices=["serve", "foretell"],
        default="serve",
        help="`serve deploy` and then SIGKILL, or `foretell serve --cluster` and then SIGTERM",
    )
    arguments = parser.parse_args()
    if os.environ.get(_INSIDE) != str(os.getpid()):
        command = [*UNSHARE, sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        os.execvpe(command[0], command, os.environ | {_INSIDE: str(os.getpid())})
    with contextlib.ExitStack() as stack:
        print(json.dumps(_experiment(arguments.model, arguments.deploy, stack)), flush=True)


if __name__ == "__main__":
    main()
