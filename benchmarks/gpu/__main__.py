"""Test the CUDA path and time it, within ten minutes. The report is printed, and written to a file."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TextIO
from unittest.mock import patch

from benchmarks.gpu.wheels import WHEELS, use_stand_ins

ROOT = Path(__file__).parents[2]
KERNEL_TESTS = (
    *("attention", "sampling", "verify_tree", "rejection_sampling", "kv_compaction"),
    *("distribution", "peer_bugs", "cuda", "cuda_encoders"),
)

_TEST_SHARE = 0.5  # of the time. Most of it goes into compiling, which later steps then find done.
_MAX_SHARDS = 8

Steps = Mapping[str, Callable[[], object]]


class Report:
    """Runs each step in a process of its own, since after a CUDA fault a process can launch nothing more."""

    def __init__(self, file: TextIO) -> None:
        self._file, self.failed = file, list[str]()

    def write(self, text: str) -> None:
        for stream in (sys.stdout, self._file):
            print(text, file=stream, flush=True)

    def run(self, steps: Steps, seconds: float) -> None:
        """Side by side. A step that fails or runs out of time is reported with what it had printed."""
        deadline, fork = time.monotonic() + seconds, multiprocessing.get_context("fork")
        with ExitStack() as stack:
            logs = [stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in steps]
            children = [
                fork.Process(target=_run_into, args=pair) for pair in zip(logs, steps.values(), strict=True)
            ]
            for child in children:
                child.start()
                stack.callback(child.kill)
            for name, child, log in zip(steps, children, logs, strict=True):
                child.join(max(deadline - time.monotonic(), 0))
                outcome = {0: "ok", None: f"FAILED: stopped after {seconds:.0f} s"}.get(
                    child.exitcode, "FAILED"
                )
                self.failed += [name] * (outcome != "ok")
                log.seek(0)
                self.write(f"\n== {name}: {outcome}\n{log.read()}".rstrip())


def _run_into(log: TextIO, step: Callable[[], object]) -> None:
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
    step()


def describe_machine() -> None:
    import torch

    for module, wheel in WHEELS.items():
        print(f"{wheel} {import_module(module).__version__ if find_spec(module) else 'is MISSING'}")
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA GPU, so nothing ran. --smoke runs this code on a simulated one.")
    print(f"{torch.cuda.get_device_name()}, with {torch.cuda.mem_get_info()[0] / 2**30:.1f} GiB free")


def run_kernel_tests(shard: int, shards: int, smoke: bool) -> None:
    """A smoke run only collects them. `pytest tests/kernels` runs the same tests under the interpreter."""
    import pytest
    import torch

    class Shard:
        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            items[:] = items[shard::shards]

    torch.set_num_threads(1)
    os.chdir(ROOT)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = [
        "-m",
        "gpu",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *(["-qq", "--collect-only"] if smoke else ["-q"]),
    ]
    sys.exit(pytest.main([*options, *(f"tests/kernels/test_{name}.py" for name in KERNEL_TESTS)], [Shard()]))


@contextmanager
def _smoke_device() -> Iterator[None]:
    """The simulator, with fewer and larger programs, since the interpreter's time follows their number."""
    from benchmarks.gpu.simulator import simulate_cuda
    from foretell.decoding.sizing import FLAT_COST, PassCost

    with (
        simulate_cuda(),
        patch("foretell.kernels.triton.sampling._BLOCK", 16_384),
        patch.multiple("foretell.models.graphs", MAX_NODES=2, MAX_BATCH=1),
        patch.object(PassCost, "measure", lambda run: run(1) or FLAT_COST),
    ):
        yield


def run_all(report: Report, smoke: bool, seconds: float) -> None:
    """This process imports what the steps share, and never touches CUDA, which a fork could not inherit."""
    deadline, on_device = time.monotonic() + seconds, _smoke_device() if smoke else lambda step: step
    from benchmarks.gpu import checkpoints, passes, pipelines
    from benchmarks.kernels.__main__ import time_kernels

    report.run({"machine": on_device(describe_machine)}, 60)
    if report.failed:
        return
    report.run({write.__name__: partial(write, smoke) for write in checkpoints.WRITERS}, 90)

    shards = 1 if smoke else min(max((os.cpu_count() or 1) // 2, 1), _MAX_SHARDS)
    tests: dict[str, Callable[[], object]] = {}
    for shard in range(shards):
        tests[f"kernel tests, {shard + 1} of {shards}"] = partial(run_kernel_tests, shard, shards, smoke)
    for name in pipelines.PIPELINES:
        tests[f"{name} against torch"] = on_device(partial(pipelines.check, name, smoke))
    report.run(tests, _TEST_SHARE * seconds)

    timings: dict[str, Callable[[], object]] = {"kernels": partial(time_kernels, smoke)}
    for name in [*passes.DECODERS][: 1 if smoke else None]:
        timings[f"passes of {name}"] = on_device(partial(passes.time_passes, name, smoke))
    for name in pipelines.PIPELINES:
        timings[f"{name} by streams"] = on_device(partial(pipelines.time_streams, name, smoke))
    for done, (name, step) in enumerate(timings.items()):
        # One at a time. Each may take two and a half times its share of what is left.
        report.run({name: step}, (deadline - time.monotonic()) * min(2.5 / (len(timings) - done), 1))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-report.txt")
    parser.add_argument("--seconds", type=float, default=560, help="the time limit (default: %(default)s)")
    parser.add_argument("--smoke", action="store_true", help="tiny shapes on a simulated GPU")
    options = parser.parse_args()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with options.output.open("w") as file, tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ |= {
            "TRITON_INTERPRET": str(int(options.smoke)),
            "HF_HUB_OFFLINE": "1",
            "XDG_CACHE_HOME": folder,
        }
        use_stand_ins()
        report = Report(file)
        if options.smoke:
            report.write("Smoke run. These are times of a simulation on a CPU, and say nothing about a GPU.")
        run_all(report, options.smoke, options.seconds)
        report.write(f"\nFAILED: {'; '.join(report.failed)}" if report.failed else "\nAll steps passed.")
    sys.exit(bool(report.failed))


if __name__ == "__main__":
    main()
