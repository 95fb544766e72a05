"""KV memory: one bounded pool for a model, in which each stream has a contiguous range of rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from weakref import WeakSet

import torch

from foretell.api.errors import OptionError, OverloadedError
from foretell.kernels import Backend
from foretell.kernels.batch import MAX_BATCH

_MIN_SLACK, _SLACK_DIVISOR = 64, 8  # A cache grows by an eighth more than it needs, so that it seldom moves.
_SHORT_DIVISOR = 32  # A sequence is short if the pool could hold this many like it.
_FREE_MEMORY_SHARE = 0.2  # A server's four applications may all size their pools at the same moment.


@dataclass(eq=False)
class KVCache:
    """Rows `[start, start + capacity)` of the pool. Rolling back is setting a smaller `length`."""

    start: int
    capacity: int
    length: int = 0
    limit: int = 0
    """The most rows that it may have. It exceeds `capacity` in a cache that gets its rows on demand."""

    def __post_init__(self) -> None:
        self.limit = self.limit or self.capacity


class KVPool:
    """One tensor for all streams, so that a kernel serves a whole batch in one launch. Not thread-safe."""

    def __init__(self, backend: Backend, layers: int, kv_heads: int, head_dim: int, rows: int) -> None:
        # [layers, keys and values, kv_heads, rows, head_dim]
        # It is never cleared: kernels read only rows that the stream itself has written.
        self.tensor = torch.empty(
            layers, 2, kv_heads, rows, head_dim, dtype=backend.cache_dtype, device=backend.device
        )
        self.layers = self.tensor.unbind()
        self.rows = self._max_request = rows
        self._caches: list[KVCache] = []  # oldest first
        self._on_demand: set[KVCache] = set()
        _POOLS.add(self)

    @property
    def used(self) -> int:
        return sum(cache.capacity for cache in self._caches)

    def fit_free_memory(self, stream_rows: int) -> None:
        """On a GPU, grow until a full batch of such streams fits, within a share of its free memory.

        Call it after the weights are loaded, while the pool is unused. One request's limit stays the same.
        """
        if not self.tensor.is_cuda:
            return
        (layers, _, kv_heads, _, head_dim), (free, _) = (
            self.tensor.shape,
            torch.cuda.mem_get_info(self.tensor.device),
        )
        affordable = int(_FREE_MEMORY_SHARE * free) // (self.tensor.nbytes // self.rows)
        addressable = (2**31 - 1) // (kv_heads * head_dim)  # The Triton kernels take strides as int32.
        if (rows := min(MAX_BATCH * stream_rows, affordable, addressable)) > self.rows:
            self.tensor = self.tensor.new_empty(layers, 2, kv_heads, rows, head_dim)
            self.layers, self.rows = self.tensor.unbind(), rows
            torch.cuda.empty_cache()  # Other processes may have the old tensor's memory.

    def reserve(self, rows: int, on_demand: bool = False) -> KVCache:
        """A cache that has all its rows from the start, or one that has none until `allocate` gives them."""
        if rows < 1:
            raise ValueError(f"cannot reserve {rows} rows")
        if rows > self._max_request:
            raise OptionError(
                f"the request needs {rows} rows of KV memory, and may have only {self._max_request}"
            )
        if on_demand:
            self._on_demand.add(cache := KVCache(0, 0, limit=rows))
        elif (start := self._find_gap(rows)) is not None:
            cache = KVCache(start, rows)
        else:
            raise OverloadedError(
                f"KV memory is full: {self.used} of {self.rows} rows are in use, with no gap of {rows}"
            )
        self._caches.append(cache)
        return cache

    def allocate(self, needs: Mapping[KVCache, int]) -> set[KVCache]:
        """Grow caches to the rows that they need, and return those that must wait. Any cache may move.

        Short sequences come first, and then the oldest. If the pool is full, those that come last are
        preempted: they lose their newest rows, which the decode loop computes again from their tokens. vLLM
        does the same, but drops all of a sequence's rows. Only caches in `needs` are preempted.
        """
        queue = [cache for cache in self._caches if cache in self._on_demand and cache in needs]
        queue.sort(key=lambda cache: needs[cache] > self.rows // _SHORT_DIVISOR)
        for place, cache in enumerate(queue, 1):
            if (rows := needs[cache]) <= cache.capacity:
                continue
            unused, victims = self.rows - self.used + cache.capacity, queue[place:]
            if rows <= (most := min(unused + sum(victim.capacity for victim in victims), cache.limit)):
                rows = min(rows + max(rows // _SLACK_DIVISOR, _MIN_SLACK), most)
                _preempt(victims, rows - unused)
                self._grow(cache, rows)
        return {cache for cache in queue if cache.capacity < needs[cache]}

    def copy(self, source: KVCache, target: KVCache, length: int) -> None:
        """Fork: make `target` hold the first `length` rows of `source`."""
        if length > min(source.length, target.capacity):
            raise ValueError(f"cannot copy {length} rows from {source} to {target}")
        rows = self.tensor.narrow(3, source.start, length)
        self.tensor.narrow(3, target.start, length).copy_(rows)
        target.length = length

    def release(self, cache: KVCache) -> None:
        self._caches.remove(cache)
        self._on_demand.discard(cache)

    def _by_start(self) -> list[KVCache]:
        return sorted((cache for cache in self._caches if cache.capacity), key=lambda cache: cache.start)

    def _find_gap(self, rows: int, ignored: KVCache | None = None) -> int | None:
        """The lowest gap that fits, which leaves the pool's far pages untouched under light load."""
        start = 0
        for other in self._by_start():
            if other is not ignored:
                if other.start - start >= rows:
                    break
                start = other.start + other.capacity
        return start if start + rows <= self.rows else None

    def _grow(self, cache: KVCache, rows: int) -> None:
        """Move it to a gap. If the free rows are too scattered for that, pack all caches end to end."""
        start, cache.capacity = self._find_gap(rows, cache), rows
        if start is not None:
            self._move(cache, start)
            return
        caches = self._by_start()
        starts = [*zip(caches, accumulate((each.capacity for each in caches), initial=0), strict=False)]
        # In this order, no cache lands on rows that have yet to move.
        for each, start in starts:
            self._move(each, min(start, each.start))
        for each, start in reversed(starts):
            self._move(each, start)

    def _move(self, cache: KVCache, start: int) -> None:
        if cache.length and start != cache.start:
            for layer in self.layers:  # The ranges may overlap, so each layer goes through a copy.
                rows = layer.narrow(2, cache.start, cache.length).clone()
                layer.narrow(2, start, cache.length).copy_(rows)
        cache.start = start


def _preempt(caches: list[KVCache], rows: int) -> None:
    """Free that many rows from the ends of the last caches."""
    for cache in reversed(caches):
        taken = min(max(rows, 0), cache.capacity)
        cache.capacity, rows = cache.capacity - taken, rows - taken
        cache.length = min(cache.length, cache.capacity)


_POOLS = WeakSet[KVPool]()


def rows_in_use() -> int:
    """The allocated rows of all pools in this process."""
    return sum(pool.used for pool in _POOLS)
