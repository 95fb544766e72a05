"""Time each Triton kernel. It uses random weights and downloads nothing."""

import argparse
import os
import sys
import timeit
from collections.abc import Callable

import torch

from benchmarks.kernels.cases import KERNELS, SEVEN_B, SMOKE, Pass, model_step
from foretell.api.options import Precision
from foretell.kernels import Backend

SDPA_SPEEDUP, STEP_SHARE = 2.0, 0.05
NO_GPU = (
    "torch sees no CUDA GPU, so there is no GPU figure. "
    "--smoke runs this benchmark's code under Triton's interpreter."
)


def seconds(run: Callable[[], object], device: torch.device) -> float:
    """On a GPU, the median between CUDA events, with the L2 cache cleared before each run."""
    if device.type == "cpu":
        return timeit.timeit(run, number=1)
    from triton.testing import do_bench

    return float(do_bench(run, return_mode="median")) / 1e3


def copy_bandwidth(device: torch.device) -> float:
    """Bytes a second, read and written, of a plain copy: what this memory can be made to deliver."""
    source = torch.zeros(2**30 if device.type == "cuda" else 2**20, dtype=torch.uint8, device=device)
    destination = torch.empty_like(source)
    return 2 * source.nbytes / seconds(lambda: destination.copy_(source), device)


def report(p: Pass, bandwidth: float) -> None:
    device = p.triton.device
    print(f"\n{p.requests} x {p.nodes} nodes after {p.prefix} rows")
    print(f"{'':48}{'Triton, us':>12}{'baseline, us':>14}{'speed-up':>10}{'of bandwidth':>14}")
    rows: dict[str, list[tuple[str, float, float]]] = {}
    for kernel in KERNELS:
        rows[kernel.__name__] = []
        for case in kernel(p):
            ours, theirs = seconds(case.kernel, device), seconds(case.baseline, device)
            rows[kernel.__name__].append((case.label, ours, theirs))
            name, share = f"{kernel.__name__}: {case.label}", case.traffic / ours / bandwidth
            print(f"{name:48}{ours * 1e6:12.1f}{theirs * 1e6:14.1f}{theirs / ours:9.2f}x{share:14.1%}")

    def verdict(met: bool) -> str:
        return "not judged without a GPU" if device.type == "cpu" else "met" if met else "MISSED"

    _, ours, sdpa = rows["attention"][0]
    speedup, step = sdpa / ours, seconds(model_step(p), device)
    print(
        f"Attention is {speedup:.2f}x masked SDPA. "
        f"Target {SDPA_SPEEDUP:.0f}x: {verdict(speedup >= SDPA_SPEEDUP)}"
    )
    for label, sampling, _ in rows["sampling"]:
        share = (sampling + rows["verify_tree"][0][1] + rows["kv_compaction"][0][1]) / step
        print(
            f"Acceptance ({label}) and compaction are {share:.1%} of a {step * 1e3:.1f} ms step. "
            f"Target under {STEP_SHARE:.0%}: {verdict(share < STEP_SHARE)}"
        )


def time_kernels(smoke: bool, precision: Precision | None = None) -> None:
    os.environ["TRITON_INTERPRET"] = "1" if smoke else "0"  # Triton reads it when it is imported
    from foretell.kernels.triton.backend import TritonBackend

    if smoke:
        device, model, precision = torch.device("cpu"), SMOKE, precision or "fp32"
        print("Smoke run. These are times of a Python interpreter on a CPU, and say nothing about a GPU.")
    else:
        device, model, precision = torch.device("cuda", 0), SEVEN_B, precision or "bf16"
        print(f"{torch.cuda.get_device_name(device)}, {precision}, the shape of a 7B model")

    torch.manual_seed(0)
    backends = TritonBackend(device, precision, 1), Backend(device, precision, 1)
    bandwidth = copy_bandwidth(device)
    print(f"A plain copy moves {bandwidth / 1e9:.0f} GB/s. Unless named, the baseline is the torch path.")
    for shape in model.passes:
        report(Pass(model, *backends, *shape), bandwidth)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument(
        "--smoke", action="store_true", help="tiny shapes under Triton's interpreter, on the CPU"
    )
    parser.add_argument(
        "--precision", choices=["bf16", "fp16", "fp32"], help="default: bf16, or fp32 with --smoke"
    )
    options = parser.parse_args()
    if not options.smoke and not torch.cuda.is_available():
        sys.exit(NO_GPU)
    time_kernels(options.smoke, options.precision)


if __name__ == "__main__":
    main()
