"""Pictures on their way through the vision tower, and the cache that lets each go through once."""

import hashlib
import math
import os
import threading
from collections.abc import Generator

import torch
from PIL.Image import Image
from torch import Tensor

from foretell.api.vision import Picture
from foretell.media.picture import RawFrame, encode_picture, load_picture
from foretell.media.reader import error_prefix
from foretell.vlm.caches import Recent
from foretell.vlm.diversity import keep_diverse
from foretell.vlm.family import Family, Sight, Tiles

_DECODING = 2  # pictures at a time, since the largest take a gigabyte each


class Look:
    """Any answer that needs the picture carries its encoding on, so none repeats another's work."""

    def __init__(self, key: bytes, tiles: Tiles, family: Family) -> None:
        self.key, self.tiles = key, len(tiles.pixels)
        self._family, self._columns = family, tiles.columns
        self._waiting = list(tiles.pixels)
        self._embeddings: list[Tensor] = []
        self._work: Generator[None, None, Tensor] | None = None
        self._users = 0

    def encode(self) -> Generator[None, None, int]:
        """Run on the model's thread. Returns the number of tiles that this call finished."""
        self._users += 1
        try:
            return (yield from self._encode())
        finally:
            self._users -= 1
            if not self._users:
                self._work = None  # A tile that is half done holds tens of megabytes, which no cache counts.

    def _encode(self) -> Generator[None, None, int]:
        finished = 0
        while self._waiting:
            work, self._work = self._work or self._family.encode(self._waiting[0]), None
            try:
                next(work)
                self._work = work
            except StopIteration as stop:
                self._embeddings.append(stop.value)
                del self._waiting[0]
                finished += 1
            yield
        return finished

    def sight(self, share: float) -> Sight:
        """After `encode`."""
        if share == 1:
            return Sight(self.key, self._embeddings, self._columns)
        return Sight(self.key + repr(share).encode(), keep_diverse(self._embeddings, share), self._columns)

    def outline(self, share: float) -> Sight:
        """A stand-in with as many tokens, so that a prompt can be measured before any work is done."""
        tokens = math.ceil(share * self.tiles * self._family.tile_tokens)
        return Sight(b"", [torch.empty(0, 0)] * (self.tiles - 1) + [torch.empty(tokens, 0)], self._columns)


class Looks:
    """Any thread may use this. Pictures are decoded and cut on the caller's, away from the model's."""

    def __init__(self, family: Family, tiles: int) -> None:
        self._family = family
        self._recent = Recent[bytes, Look](tiles)
        self._lock = threading.Lock()
        self.decoding = threading.Semaphore(_DECODING)
        """Hold it while a decoded picture is in memory."""

    def key(self, content: bytes | RawFrame, budget: int, cache_salt: str) -> bytes:
        """Equal only for the same picture, tile budget and salt."""
        if isinstance(content, bytes):
            return hashlib.sha256(content).digest() + repr((cache_salt, budget)).encode()
        shape = (cache_salt, budget, content.width, content.height, content.layout)
        return hashlib.sha256(content.data).digest() + repr(shape).encode()

    def find(self, key: bytes) -> Look | None:
        with self._lock:
            return self._recent.get(key)

    def add(self, key: bytes, picture: Image, budget: int) -> Look:
        look = Look(key, self._family.cut(picture, budget), self._family)
        with self._lock:
            look = self._recent.get(key) or look
            self._recent.put(key, look, look.tiles)
        return look

    def get(self, source: Picture, budget: int, name: str | None, cache_salt: str = "") -> Look:
        with error_prefix(None if isinstance(source, os.PathLike) else name):  # a path's errors have its name
            content = encode_picture(source)
        key = self.key(content, budget, cache_salt)
        if (look := self.find(key)) is not None:
            return look
        with self.decoding:
            return self.add(key, load_picture(content, name), budget)
