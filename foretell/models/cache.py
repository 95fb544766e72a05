"""KV memory: one bounded pool for a model, in which each stream reserves a contiguous range of rows."""

from bisect import insort
from dataclasses import dataclass
from weakref import WeakSet

import torch

from foretell.api.errors import OptionError, OverloadedError
from foretell.kernels import Backend


@dataclass(eq=False)
class KVCache:
    """Rows `[start, start + capacity)` of the pool. Rolling back is setting a smaller `length`."""

    start: int
    capacity: int
    length: int = 0


class KVPool:
    """One tensor for all streams, so that a kernel serves a whole batch in one launch. Not thread-safe."""

    def __init__(self, backend: Backend, layers: int, kv_heads: int, head_dim: int, rows: int) -> None:
        # [layers, keys and values, kv_heads, rows, head_dim]
        # It is never cleared: kernels read only rows that the stream itself has written.
        self.tensor = torch.empty(
            layers, 2, kv_heads, rows, head_dim, dtype=backend.cache_dtype, device=backend.device
        )
        self.layers = self.tensor.unbind()
        self.rows = rows
        self._reserved: list[KVCache] = []
        _POOLS.add(self)

    @property
    def used(self) -> int:
        return sum(cache.capacity for cache in self._reserved)

    def reserve(self, rows: int) -> KVCache:
        """Take the lowest gap that fits, which leaves the pool's far pages untouched under light load."""
        if rows < 1:
            raise ValueError(f"cannot reserve {rows} rows")
        if rows > self.rows:
            raise OptionError(f"the request needs {rows} rows of KV memory, and there are only {self.rows}")
        start = 0
        for other in self._reserved:
            if other.start - start >= rows:
                break
            start = other.start + other.capacity
        if start + rows > self.rows:
            raise OverloadedError(
                f"KV memory is full: {self.used} of {self.rows} rows are in use, with no gap of {rows}"
            )
        cache = KVCache(start, rows)
        insort(self._reserved, cache, key=lambda other: other.start)
        return cache

    def copy(self, source: KVCache, target: KVCache, length: int) -> None:
        """Fork: make `target` hold the first `length` rows of `source`."""
        if length > min(source.length, target.capacity):
            raise ValueError(f"cannot copy {length} rows from {source} to {target}")
        rows = self.tensor.narrow(3, source.start, length)
        self.tensor.narrow(3, target.start, length).copy_(rows)
        target.length = length

    def release(self, cache: KVCache) -> None:
        self._reserved.remove(cache)


_POOLS = WeakSet[KVPool]()


def rows_in_use() -> int:
    """The reserved rows of all pools in this process."""
    return sum(pool.used for pool in _POOLS)
