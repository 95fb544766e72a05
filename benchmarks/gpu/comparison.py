"""Compares each kernel that a pipeline launches with the torch path, on the very same inputs.

Comparing two whole runs would show little. In bf16 they part at the first near tie, and never meet again.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foretell.kernels import Backend, Paths, TreeBatch

_TOLERANCE = 0.04  # of a row's norm. A bf16 value is rounded by up to 0.4%.
_KERNELS = (
    "tree_attention",
    "cross_attention",
    "pick_tokens",
    "accept_exact",
    "accept_tolerance",
    "accept_rejection",
)
_BUILDERS = ("encoder_attention", "conformer_block")


def _agree(actual: Any, expected: Any) -> bool:
    """Tokens and paths must be equal, and activations and log-probabilities close."""
    if not isinstance(actual, Tensor):
        return all(map(_agree, actual, expected))
    if not actual.is_floating_point():
        return actual.equal(expected)
    errors, norms = (actual.float() - expected).norm(dim=-1), expected.float().norm(dim=-1)
    return bool((errors <= _TOLERANCE * norms + 1e-4).all())


class Comparison:
    """Counts the calls of each kernel, and those that disagree. Raising would only make the engine retry."""

    def __init__(self) -> None:
        self.calls, self.mismatches = Counter[str](), Counter[str]()

    def attach(self, backend: Backend) -> Backend:
        reference = Backend(backend.device, backend.precision, backend.threads)
        reference.pads_batches = False
        for names, wrap in (_KERNELS, self._run), (_BUILDERS, self._build):
            for name in names:
                setattr(backend, name, partial(wrap, name, getattr(backend, name), getattr(reference, name)))
        backend.compact = partial(self._compact, backend.compact)
        return backend

    def _record(self, name: str, agrees: bool) -> None:
        self.calls[name] += 1
        if not agrees:
            self.mismatches[name] += 1

    def _run(
        self, name: str, ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any, **options: Any
    ) -> Any:
        """torch goes first, so that later passes read the KV rows that Triton wrote."""
        expected, actual = theirs(*args, **options), ours(*args, **options)
        self._record(name, _agree(actual, expected))
        return actual

    def _build(self, name: str, ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any) -> Any:
        return partial(self._run, name, ours(*args), theirs(*args))

    def _compact(self, compact: Callable[..., None], caches: Tensor, batch: TreeBatch, paths: Paths) -> None:
        trees = [caches.narrow(3, span.kv_start + span.prefix_len, span.num_nodes) for span in batch.spans]
        expected = [rows[:, :, :, path[path >= 0]] for rows, path in zip(trees, paths.nodes, strict=True)]
        compact(caches, batch, paths)
        actual = [rows.narrow(3, 0, moved.shape[3]) for rows, moved in zip(trees, expected, strict=True)]
        self._record("compact", all(map(torch.equal, actual, expected)))
