"""Race this version's server against another checkout's, in one run. It needs a quiet machine."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.serving import door, inputs, neighbours
from benchmarks.serving.live import Live
from foretell import Client, Controller
from foretell.client.load import playlist

PARTS = ("base", "default", "act", "door", "robot", "holds", "size")
_BASE = ("--model", "openai/whisper-base")
_THIS = Path(sys.executable).with_name("foretell")
_OTHER_GUESS, _ACTS = 5, 200
_HOLDS = ("kills", "soak", "limits", "--kills", "1", "--minutes", "0.5", "--flood-seconds", "6")


def _live(title: str, flags: tuple[str, ...], clips: list[bytes], seconds: float) -> int:
    """The crowd comes first, when the server has nothing to go by but its timing at the start."""
    print(f"{title}, this version:", flush=True)
    with inputs.serving(_THIS, *flags) as server:
        live = Live(server, clips, seconds)
        admitted = live.admitted()
        live.crowd(4 * admitted)
        return live.capacity(admitted, most=admitted)


def _act(policy: Client | Controller) -> tuple[float, float]:
    """At 20 Hz, the median milliseconds of a call, and of the part that its `stats` count as work."""
    generator, times = np.random.default_rng(0), []
    for _ in range(_ACTS):
        observation, began = inputs.observation(generator), time.perf_counter()
        work = policy.act(observation).stats.seconds
        times.append((taken := time.perf_counter() - began, work))
        time.sleep(max(0.05 - taken, 0))
    taken, work = 1000 * np.median(times[_ACTS // 10 :], axis=0)
    return taken, work


def _acts(versions: dict[str, Path]) -> None:
    for name, foretell in versions.items():
        with inputs.serving(foretell, "vla") as server, Client(server.grpc) as client:
            taken, work = _act(client)
        print(f"One Act, {name}: {taken:.1f} ms, which is {taken - work:.1f} more than the policy's work")
    with Controller() as controller:
        taken, work = _act(controller)
    print(f"The same call with no server: {taken:.1f} ms, which is {taken - work:.1f} more", flush=True)


def _lines(foretell: Path) -> int:
    code = "import foretell.services as s; print(s.__path__[0])"
    folder = subprocess.check_output([foretell.with_name("python"), "-I", "-c", code], text=True).strip()
    files = (path for path in Path(folder).rglob("*") if path.suffix in (".py", ".js", ".html", ".css"))
    return sum(path.read_bytes().count(b"\n") for path in files)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.race", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--against",
        type=Path,
        default=os.environ.get("FORETELL_AGAINST"),
        help="the other checkout's `foretell` command",
    )
    parser.add_argument("--data", type=Path, default=os.environ.get("FORETELL_DATA"))
    parser.add_argument("--seconds", type=float, default=30, help="at each level of live streams")
    arguments = parser.parse_args()
    if arguments.data is None:
        parser.error("give --data, or set FORETELL_DATA")
    parts, other, seconds = arguments.parts, arguments.against, arguments.seconds
    versions = {"this version": _THIS} | ({"the other": other} if other else {})

    if {"base", "default"} & {*parts}:
        clips, carried = (
            playlist.read_clips(inputs.recordings(arguments.data / "speech-eval")[::2], seconds),
            {},
        )
        if other:
            print("whisper-base, the other:", flush=True)
            with inputs.serving(other, *_BASE) as server:
                carried["whisper-base, the other"] = Live(server, clips, seconds).capacity(_OTHER_GUESS)
        for part, title, flags in (
            ("base", "whisper-base", _BASE),
            ("default", "The default recognizer", ()),
        ):
            if part in parts:
                carried[f"{title}, this version"] = _live(title, flags, clips, seconds)
        for name, streams in carried.items():
            print(f"{name}, carries {streams} live streams")
    if "act" in parts:
        _acts(versions)
    if "door" in parts:
        print("A front door on one core, with a stand-in replica:", flush=True)
        door.measure([150, 200], seconds / 4)
    for name, foretell in versions.items() if "robot" in parts else ():
        print(f"A 20 Hz robot, {name}:", flush=True)
        neighbours.measure(foretell, arguments.data, seconds / 2)
    if "holds" in parts:
        subprocess.run(
            [sys.executable, "-m", "benchmarks.serving", *_HOLDS, "--data", arguments.data], check=True
        )
    for name, foretell in versions.items() if "size" in parts else ():
        print(f"Lines in services/, {name}: {_lines(foretell):,}")


if __name__ == "__main__":
    main()
