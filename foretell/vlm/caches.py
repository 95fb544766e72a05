"""The prefix cache, which lets a follow-up question skip the earlier turns."""

from collections.abc import Hashable, Sequence

from cachetools import LRUCache
from torch import Tensor

from foretell.models.cache import KVCache, KVPool
from foretell.vlm.family import Prompt
from foretell.vlm.model import reusable_rows

_MIN_PREFIX = 16  # rows


class PrefixCache:
    """Copies of KV rows, with their features for the drafter. They lie outside the pool, and hold up nothing.

    Rows are reused only under the salt that stored them. All salts share one capacity.
    """

    def __init__(self, pool: KVPool, rows: int) -> None:
        self._pool = pool
        self.prefixes = LRUCache[tuple[str, tuple[Hashable, ...]], tuple[Tensor, Tensor]](
            rows, getsizeof=lambda kv_and_features: kv_and_features[0].shape[3]
        )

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
        """`keys` and `features` say what the cache's first rows hold, unless it was preempted."""
        length = min(len(keys), cache.length, int(self.prefixes.maxsize))
        kept = tuple(keys[:length])
        for older in self._stored(cache_salt):
            if kept[: len(older)] == older:
                del self.prefixes[cache_salt, older]
        kv = self._pool.tensor.narrow(3, cache.start, length).clone()
        self.prefixes[cache_salt, kept] = kv, features[:length].clone()

    def _stored(self, cache_salt: str) -> list[tuple[Hashable, ...]]:
        """Other salts' entries are never compared with a prompt, since the time taken would show a match."""
        return [keys for salt, keys in self.prefixes if salt == cache_salt]
