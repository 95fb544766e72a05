"""The back end that launches the Triton kernels. Linear layers and an encoder's attention stay with torch."""

import torch
import triton
from torch import Tensor

from foretell.api.errors import OptionError
from foretell.api.options import Precision
from foretell.kernels.backend import Backend
from foretell.kernels.batch import TreeBatch
from foretell.kernels.triton import (
    attention,
    kv_compaction,
    rejection_sampling,
    sampling,
    verify_tree,
    warmup,
)

INTERPRETED = not isinstance(attention.attention_kernel, triton.JITFunction)


class TritonBackend(Backend):
    pick_tokens = staticmethod(sampling.pick_tokens)
    accept_exact = staticmethod(verify_tree.accept_exact)
    accept_tolerance = staticmethod(verify_tree.accept_tolerance)
    accept_rejection = staticmethod(rejection_sampling.accept_rejection)
    compact = staticmethod(kv_compaction.compact)

    def __init__(self, device: torch.device, precision: Precision, threads: int) -> None:
        if device.type != "cuda" and not INTERPRETED:
            raise OptionError("Triton needs CUDA, or TRITON_INTERPRET=1 from before it is first imported")
        if precision == "int8":
            raise OptionError("the Triton kernels run in bf16, fp16 or fp32, not int8")
        if precision == "bf16" and INTERPRETED:
            raise OptionError("Triton's interpreter multiplies bf16 wrongly; choose fp16 or fp32")
        super().__init__(device, precision, threads)
        self.name = "triton (interpreted)" if INTERPRETED else "triton"
        self.min_programs = (
            1 if INTERPRETED else 2 * torch.cuda.get_device_properties(device).multi_processor_count
        )
        """How many programs fill the device. Attention splits the prefix until it has this many."""

    def try_kernel(self) -> None:
        """Compile and run the smallest kernel. It raises if there is no C compiler, for example."""
        batch = TreeBatch([[-1]], [0], [0], self.device)
        self.accept_exact(batch.positions, batch.positions, batch).lengths.tolist()

    def compile_kernels(
        self, heads: int, kv_heads: int, head_dim: int, cross_attention: bool = False
    ) -> None:
        if not INTERPRETED:
            like = torch.empty(0, dtype=self.dtype, device=self.device)
            warmup.compile_attention(like, heads // kv_heads, head_dim, cross_attention)
            warmup.compile_acceptance(like, head_dim)

    def tree_attention(self, q: Tensor, k: Tensor, v: Tensor, kv_cache: Tensor, batch: TreeBatch) -> Tensor:
        return attention.attention(q, (k, v), kv_cache, batch, None, self.min_programs)

    def cross_attention(
        self, q: Tensor, kv_cache: Tensor, batch: TreeBatch, key_bias: Tensor | None = None
    ) -> Tensor:
        return attention.attention(q, None, kv_cache, batch, key_bias, self.min_programs)
