"""The C int8 layer beside torch's FBGEMM, on a Parakeet block's shapes, with weights that stream from memory.

Foretell's time includes the rotation, which FBGEMM does not do.
"""

import argparse
import os
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from foretell.kernels import select_backend

# (inputs, outputs)
SHAPES = (*[(1024, 4096), (4096, 1024)] * 2, (1024, 3072), (1024, 1024), (1024, 2048), (1024, 1024))


def fbgemm_linear(weight: Tensor) -> Callable[[Tensor], Tensor]:
    with warnings.catch_warnings(action="ignore"):  # quantized tensors are deprecated
        quantized = torch.quantize_per_tensor(weight, weight.abs().max().item() / 127, 0, torch.qint8)
        packed = torch.ops.quantized.linear_prepack(quantized, None)
    return lambda x: torch.ops.quantized.linear_dynamic(x, packed, True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels.linear", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--blocks", type=int, default=6, help="each has 24 MB of weights")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 30, 100, 400])
    parser.add_argument("--avx2", action="store_true", help="hold both to AVX2")
    arguments = parser.parse_args()
    if arguments.avx2:
        os.environ["FORETELL_KERNELS"] = "avx2"
    backend = select_backend("cpu", "int8", arguments.threads)
    if "AVX2" in backend.name:
        os.environ["FBGEMM_ENABLE_INSTRUCTIONS"] = "AVX2"  # read at its first call
    torch.backends.quantized.engine = "fbgemm"
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    weights = [torch.randn(outputs, inputs) for inputs, outputs in SHAPES] * arguments.blocks
    sides: dict[str, list[Callable[[Tensor], Tensor]]] = {
        "Foretell": [backend.linear(weight) for weight in weights],
        "FBGEMM": [fbgemm_linear(weight) for weight in weights],
    }

    print(f"{backend.name}, {arguments.threads} threads: GOP/s, the median of 5")
    for rows in arguments.rows:
        inputs, seconds = {size: torch.randn(rows, size) for size in (1024, 4096)}, defaultdict(list)
        for _ in range(5):
            for name, layers in sides.items():
                time.sleep(0.02)  # until the other side's threads have stopped spinning
                began = time.perf_counter()
                for layer, weight in zip(layers, weights, strict=True):
                    layer(inputs[weight.shape[1]])
                seconds[name].append(time.perf_counter() - began)
        operations = 2e-9 * rows * sum(weight.numel() for weight in weights)
        ours, theirs = (operations / statistics.median(seconds[name]) for name in sides)
        print(f"  {rows:4} rows   Foretell {ours:5.0f}   FBGEMM {theirs:5.0f}   {ours / theirs:.2f}x")


if __name__ == "__main__":
    main()
