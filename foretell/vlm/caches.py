"""What one answer leaves for the next: pictures' embeddings, and conversations' KV rows. Both are bounded."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from foretell.models.cache import KVCache, KVPool
from foretell.vlm.model import reusable
from foretell.vlm.prompt import Prompt

_WORTH_REUSING = 16  # rows

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Recent(Generic[K, V]):
    """The most recently used values whose sizes fit a budget."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def keys(self) -> list[K]:
        return list(self._entries)

    def get(self, key: K) -> V | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: K, value: V, size: int) -> None:
        self.drop(key)
        if size <= self.budget:
            self._entries[key], self.used = (value, size), self.used + size
        while self.used > self.budget:
            self.drop(next(iter(self._entries)))

    def drop(self, key: K) -> None:
        if key in self._entries:
            self.used -= self._entries.pop(key)[1]


class _Prefix(NamedTuple):
    kv: Tensor
    features: Tensor
    """For the drafter."""


class PrefixCache:
    """Copies of KV rows. They lie outside the pool, so they never keep a request waiting for memory.

    Rows are reused only under the salt that stored them. All salts share one budget.
    """

    def __init__(self, pool: KVPool, rows: int) -> None:
        self._pool = pool
        self._recent = Recent[tuple[str, tuple[Hashable, ...]], _Prefix](rows)

    @property
    def used(self) -> int:
        return self._recent.used

    def restore(self, prompt: Prompt, cache: KVCache, cache_salt: str) -> list[Tensor]:
        """Fill an empty cache with the longest known start of the prompt. Returns those rows' features."""
        lengths = {keys: reusable(prompt, keys) for keys in self._stored(cache_salt)}
        keys = max(lengths, key=lengths.__getitem__, default=())
        # Every prompt opens alike. So short a match must not keep a conversation among the recent ones.
        if lengths.get(keys, 0) < _WORTH_REUSING or (prefix := self._recent.get((cache_salt, keys))) is None:
            return []
        cache.length = length = lengths[keys]
        self._pool.tensor.narrow(3, cache.start, length).copy_(prefix.kv.narrow(3, 0, length))
        return [prefix.features[:length]]

    def store(
        self, keys: Sequence[Hashable], cache: KVCache, features: Sequence[Tensor], cache_salt: str
    ) -> None:
        """`keys` and `features` say what the cache's first rows hold."""
        length = min(len(keys), self._recent.budget)
        kept = tuple(keys[:length])
        for older in self._stored(cache_salt):
            if kept[: len(older)] == older:
                self._recent.drop((cache_salt, older))
        kv = self._pool.tensor.narrow(3, cache.start, length).clone()
        self._recent.put((cache_salt, kept), _Prefix(kv, torch.cat(list(features))[:length].clone()), length)

    def _stored(self, cache_salt: str) -> list[tuple[Hashable, ...]]:
        """Other salts' entries are never compared with a prompt, since the time taken would show a match."""
        return [keys for salt, keys in self._recent.keys() if salt == cache_salt]  # noqa: SIM118
