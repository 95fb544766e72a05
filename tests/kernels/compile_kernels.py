"""Compile every kernel for the GPU architecture in argv, with no GPU, and print what came out as JSON.

The real launchers run on empty CPU tensors against a driver that only names a target. Each kernel is
therefore compiled with the types, constants and alignments of a real launch.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from foretell.kernels import Sampling
from foretell.kernels.triton import sampling, warmup
from foretell.kernels.triton.attention import attention
from tests.kernels.cases import Attention, chain, make_batch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def launch_everything():
    # The largest tiles of each type, then the smallest with a split prefix.
    large, small = make_batch([chain(70)], [100]), make_batch([[-1]], [1000])
    for dtype in DTYPES:
        q, k, v, cache, _ = Attention.random(large, 4, 1, 128, dtype)
        attention(q, (k, v), cache, large, None, min_programs=1)
    for dtype in (torch.bfloat16, torch.float32):
        q, k, v, cache, _ = Attention.random(small, 2, 2, 64, dtype)
        attention(q, (k, v), cache, small, None, min_programs=100)
        attention(q, None, cache, small, torch.zeros(cache.shape[2]), min_programs=100)

    warmup.compile_acceptance(torch.empty(0, dtype=torch.bfloat16), head_dim=128)
    sampling.pick_tokens(torch.zeros(4, 51865), make_batch([chain(4)]), [Sampling(1.0, top_k=5)])


def main():
    target, compiled, run = GPUTarget("cuda", int(sys.argv[1]), 32), [], triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )

    def compile_only(function, *args, warmup, **options):
        kernel = run(function, *args, warmup=True, **options)
        compiled.append(
            {
                "name": kernel.name,
                "dtype": str(args[0].dtype),
                "cubin": len(kernel.asm["cubin"]),
                "shared": kernel.metadata.shared,
                "tf32": ".tf32" in kernel.asm["ptx"],
            }
        )

    triton.JITFunction.run = compile_only
    launch_everything()
    print(json.dumps(compiled))


if __name__ == "__main__":
    main()
