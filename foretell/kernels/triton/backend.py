"""The back end that launches the Triton kernels. Linear layers and an encoder's attention stay with torch."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor
from torch.cuda import device_of

from foretell.api.errors import OptionError
from foretell.api.options import Precision
from foretell.kernels.acceptance import Accepted, Paths, Sampling
from foretell.kernels.backend import Backend
from foretell.kernels.batch import TreeBatch
from foretell.kernels.groups import GroupTable
from foretell.kernels.rejection import Proposals
from foretell.kernels.triton import acceptance, attention, compaction, groups, rejection, tolerance


class TritonBackend(Backend):
    """Triton launches on the thread's current device, so each method first makes that the tensors' device."""

    def __init__(self, device: torch.device, precision: Precision, threads: int) -> None:
        interpreted = not isinstance(attention.attend, triton.JITFunction)
        if device.type != "cuda" and not interpreted:
            raise OptionError("Triton needs CUDA, or TRITON_INTERPRET=1 from before it is first imported")
        if precision == "int8":
            raise OptionError("the Triton kernels run in bf16, fp16 or fp32, not int8")
        if precision == "bf16" and interpreted:
            raise OptionError("Triton's interpreter multiplies bf16 wrongly; choose fp16 or fp32")
        super().__init__(device, precision, threads)
        self.name = "triton (interpreted)" if interpreted else "triton"
        self.programs = (
            1 if interpreted else 2 * torch.cuda.get_device_properties(device).multi_processor_count
        )
        """Attention splits the prefix until it has this many programs."""

    def tree_attention(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: TreeBatch) -> Tensor:
        with device_of(q):
            return attention.tree_attention(q, k, v, cache, batch, self.programs)

    def cross_attention(
        self, q: Tensor, cache: Tensor, batch: TreeBatch, key_bias: Tensor | None = None
    ) -> Tensor:
        with device_of(q):
            return attention.cross_attention(q, cache, batch, key_bias, self.programs)

    def pick_tokens(
        self, logits: Tensor, batch: TreeBatch, samplings: Sequence[Sampling]
    ) -> tuple[Tensor, Tensor]:
        with device_of(logits):
            return acceptance.pick_tokens(logits, batch, samplings)

    def accept_exact(self, tokens: Tensor, picks: Tensor, batch: TreeBatch) -> Paths:
        with device_of(tokens):
            return acceptance.accept_exact(tokens, picks, batch)

    def accept_rejection(
        self,
        logits: Tensor,
        tokens: Tensor,
        batch: TreeBatch,
        samplings: Sequence[Sampling],
        proposals: Proposals,
    ) -> Accepted:
        with device_of(logits):
            return rejection.accept_rejection(logits, tokens, batch, samplings, proposals)

    def accept_groups(
        self,
        logits: Tensor,
        tokens: Tensor,
        batch: TreeBatch,
        samplings: Sequence[Sampling],
        proposals: Proposals,
        table: GroupTable,
    ) -> Accepted:
        with device_of(logits):
            return groups.accept_groups(logits, tokens, batch, samplings, proposals, table)

    def accept_tolerance(
        self,
        logits: Tensor,
        tokens: Tensor,
        batch: TreeBatch,
        samplings: Sequence[Sampling],
        tolerances: Tensor,
        bins: range,
    ) -> Accepted:
        with device_of(logits):
            return tolerance.accept_tolerance(logits, tokens, batch, samplings, tolerances, bins)

    def compact(self, caches: Tensor, batch: TreeBatch, paths: Paths) -> None:
        with device_of(caches):
            compaction.compact(caches, batch, paths)
