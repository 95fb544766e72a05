"""Huge pages for the weights that every decoding step reads.

Such a step waits for memory, and with pages of 4 kB also for the translation of addresses. Linux seldom maps
a file with huge pages, so the weights are copied, and replicas no longer share them.
"""

import mmap
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from foretell.kernels.native.linear import NativeLinear
from foretell.kernels.torch.linear import Linear

MAX_BYTES = 1 << 30  # Larger models stay mapped, since a copy for each replica would cost too much.
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_HUGE_PAGE = 2 << 20


def move_to_huge_pages(layers: Iterable[Linear]) -> None:
    """Put the layers side by side, in their order. Where the system has no huge pages, nothing changes."""
    native = [layer for layer in layers if isinstance(layer, NativeLinear)]
    sizes = [len(layer.packed) + -len(layer.packed) % mmap.PAGESIZE for layer in native]
    with suppress(OSError):
        if not _HUGE_PAGE <= sum(sizes) <= MAX_BYTES or "[never]" in _SETTING.read_text():
            return
        memory = mmap.mmap(-1, sum(sizes), mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        for layer, part in zip(
            native, torch.split(torch.frombuffer(memory, dtype=torch.uint8), sizes), strict=True
        ):
            layer.move_to(part[: len(layer.packed)])
