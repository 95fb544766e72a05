"""Train the small policy on recordings of two real SO-101 arms, and replay episodes that it never saw.

FOLDER is `dataset/` of github.com/WangzyNicole/Bimanual-Cloth-Manipulation. It is only read.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

TRAINING, TEST = "0-19", "20-23"  # The rows of episode 24 are truncated.


def repair(source: Path, copy: Path) -> None:
    """Write the dataset as LeRobot would have, and link to its videos.

    Its paths use a name of v3.0, its rows have no task, and its timestamps are the clock's, not the videos'.
    """
    (copy / "meta").mkdir(parents=True)
    (copy / "videos").symlink_to(source.resolve() / "videos")
    for name in ("info.json", "episodes.jsonl", "tasks.jsonl"):
        text = (source / "meta" / name).read_text()
        (copy / "meta" / name).write_text(text.replace("{chunk_index", "{episode_chunk"))
    rate = json.loads((copy / "meta" / "info.json").read_text())["fps"]
    (copy / "data" / "chunk-000").mkdir(parents=True)
    for path in source.glob("data/chunk-000/*.parquet"):
        with suppress(pyarrow.ArrowInvalid):
            rows = pyarrow.parquet.read_table(path).drop_columns("timestamp")
            rows = rows.append_column("timestamp", [np.arange(len(rows)) / rate])
            rows = rows.append_column("task_index", [np.zeros(len(rows), int)])
            pyarrow.parquet.write_table(rows, copy / path.relative_to(source))


def _foretell(*arguments: object) -> dict[str, Any]:
    """The last line of a command's output."""
    output = subprocess.check_output([sys.executable, "-m", "foretell", *map(str, arguments)], text=True)
    return dict(json.loads(output.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vla.recordings", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--output", type=Path, help="keep the policy here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        data, policy = Path(name, "data"), arguments.output or Path(name, "policy.safetensors")
        repair(arguments.folder, data)
        device = "--device", "cpu", "--threads", arguments.threads
        recipe = "--episodes", TRAINING, "--horizon", 16, "--minutes", arguments.minutes, "--work", name
        trained = _foretell("train", "policy", "--data", data, "-o", policy, *recipe, *device)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        flags = "--episodes", TEST, "--every", 2, "--format", "json"
        replayed = _foretell("replay", data, "--model", policy, *flags, *device)
    minutes = (usage.ru_utime + usage.ru_stime) / 60
    print(f"Trained on {trained['moments']} frames, with {minutes:.1f} minutes of processor time in all")
    print(f"Episodes {trained['held_out_episodes']} chose the weights:")
    print(f"  chunk error {trained['chunk_error']} ticks, {trained['chunk_ratio']} of the baseline's")
    print(f"Replayed {replayed['frames']} frames of episodes {TEST}, with default options:")
    own, baseline = (
        np.array([joint[metric]["mean"] for joint in replayed["dimensions"]])
        for metric in ("chunk", "baseline_chunk")
    )
    print(f"  chunk error {own.mean():.1f} ticks, {replayed['chunk_ratio']:.2f} of the baseline's")
    print("  by joint:", *(f"{ratio:.2f}" for ratio in own / baseline))
    first = [joint["first"] for joint in replayed["dimensions"]]
    mean, largest = np.mean([error["mean"] for error in first]), max(error["max"] for error in first)
    print(f"  first action's error {mean:.1f} ticks, and at most {largest:.0f}")
    passes, tokens = (replayed["stats"][name] / replayed["frames"] for name in ("passes", "tokens"))
    print(f"  {passes:.1f} passes for {tokens:.0f} tokens")


if __name__ == "__main__":
    main()
