"""A bounded cache, and the prefix cache that lets a follow-up question skip the earlier turns."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from torch import Tensor

from foretell.models.cache import KVCache, KVPool
from foretell.vlm.family import Prompt
from foretell.vlm.model import reusable_rows

_MIN_PREFIX = 16  # rows

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LRUCache(Generic[K, V]):
    """The most recently used values whose sizes fit a capacity."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self.entries: dict[K, tuple[V, int]] = {}
        """Each value and its size, from the least recently used."""

    def get(self, key: K) -> V | None:
        if key not in self.entries:
            return None
        self.entries[key] = self.entries.pop(key)
        return self.entries[key][0]

    def put(self, key: K, value: V, size: int) -> None:
        self.drop(key)
        if size <= self.capacity:
            self.entries[key], self.used = (value, size), self.used + size
        while self.used > self.capacity:
            self.drop(next(iter(self.entries)))

    def drop(self, key: K) -> None:
        if key in self.entries:
            self.used -= self.entries.pop(key)[1]


class PrefixCache:
    """Copies of KV rows, with their features for the drafter. They lie outside the pool, and hold up nothing.

    Rows are reused only under the salt that stored them. All salts share one capacity.
    """

    def __init__(self, pool: KVPool, rows: int) -> None:
        self._pool = pool
        self.prefixes = LRUCache[tuple[str, tuple[Hashable, ...]], tuple[Tensor, Tensor]](rows)

    def restore(self, prompt: Prompt, cache: KVCache, cache_salt: str) -> list[Tensor]:
        """Fill an empty cache with the longest known start of the prompt. Returns those rows' features."""
        lengths = {keys: reusable_rows(prompt, keys) for keys in self._stored(cache_salt)}
        keys = max(lengths, key=lengths.__getitem__, default=())
        # Every prompt opens alike. So short a match must not count as a use of another conversation.
        if lengths.get(keys, 0) < _MIN_PREFIX or (prefix := self.prefixes.get((cache_salt, keys))) is None:
            return []
        kv, features = prefix
        cache.length = length = lengths[keys]
        self._pool.tensor.narrow(3, cache.start, length).copy_(kv.narrow(3, 0, length))
        return [features[:length]]

    def store(self, keys: Sequence[Hashable], cache: KVCache, features: Tensor, cache_salt: str) -> None:
        """`keys` and `features` say what the cache's first rows hold."""
        length = min(len(keys), self.prefixes.capacity)
        kept = tuple(keys[:length])
        for older in self._stored(cache_salt):
            if kept[: len(older)] == older:
                self.prefixes.drop((cache_salt, older))
        kv = self._pool.tensor.narrow(3, cache.start, length).clone()
        self.prefixes.put((cache_salt, kept), (kv, features[:length].clone()), length)

    def _stored(self, cache_salt: str) -> list[tuple[Hashable, ...]]:
        """Other salts' entries are never compared with a prompt, since the time taken would show a match."""
        return [keys for salt, keys in self.prefixes.entries if salt == cache_salt]
