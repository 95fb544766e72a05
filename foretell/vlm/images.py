"""Pictures on their way through the vision encoder, and the cache that encodes each of them once."""

import hashlib
import math
import os
import threading
from collections.abc import Generator, Iterator, Sequence

import torch
from cachetools import LRUCache
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import normalize

from foretell.api.vision import Picture
from foretell.media.picture import RawFrame, Thumbnail, encode_picture, find_pages, load_picture
from foretell.media.reader import error_prefix
from foretell.vlm.family import Family, ImageEmbeddings, TiledImage

_MAX_DECODED = 2  # pictures at a time, since the largest take a gigabyte each


class ImageInput:
    """One picture's encoder state, shared by every request that uses the picture."""

    def __init__(self, key: bytes, image: TiledImage, family: Family) -> None:
        self.key, self.num_tiles = key, len(image.tiles)
        self._family, self._columns = family, image.columns
        self._unencoded = list(image.tiles)
        self._encoded: list[Tensor] = []
        self._encoder: Generator[None, None, Tensor] | None = None
        """The encoder's run over the first unencoded tile. Whichever request has a turn advances it."""
        self._requests = 0

    def encode(self) -> Generator[None, None, int]:
        """Run on the engine's thread. Returns the number of tiles that this call finished."""
        self._requests += 1
        finished = 0
        try:
            while self._unencoded:
                # Taken out while it runs, so that one that raised is not resumed by another request.
                encoder, self._encoder = self._encoder or self._family.encode(self._unencoded[0]), None
                try:
                    next(encoder)
                    self._encoder = encoder
                except StopIteration as stop:
                    self._encoded.append(stop.value)
                    del self._unencoded[0]
                    finished += 1
                yield
        finally:
            self._requests -= 1
            if not self._requests:
                self._encoder = None  # a half-encoded tile holds tens of megabytes, which no cache counts
        return finished

    def embeddings(self, keep: float) -> ImageEmbeddings:
        """That share of the picture's tokens. Call it after `encode`."""
        if keep == 1:
            return ImageEmbeddings(self.key, self._encoded, self._columns)
        kept = keep_diverse(self._encoded, keep)
        return ImageEmbeddings(self.key + repr(keep).encode(), kept, self._columns)

    def dummy_embeddings(self, keep: float) -> ImageEmbeddings:
        """As many tokens as `embeddings` will have, so that a prompt can be measured before any encoding."""
        tokens = math.ceil(keep * self.num_tiles * self._family.tokens_per_tile)
        tiles = [torch.empty(0, 0)] * (self.num_tiles - 1) + [torch.empty(tokens, 0)]
        return ImageEmbeddings(b"", tiles, self._columns)


class EncoderCache:
    """Recent `ImageInput`s by content. Any thread may use it, and decodes and tiles its own pictures."""

    def __init__(self, family: Family, capacity_tiles: int) -> None:
        self._family = family
        self._images = LRUCache[bytes, ImageInput](capacity_tiles, getsizeof=lambda image: image.num_tiles)
        self._lock = threading.Lock()
        self.decode_slots = threading.Semaphore(_MAX_DECODED)
        """Hold one while a decoded picture is in memory."""

    def load(
        self, source: Picture, max_tiles: int, name: str | None, cache_salt: str = ""
    ) -> Iterator[ImageInput]:
        """The picture, or each page of a TIFF. `name` is for error messages."""
        with error_prefix(None if isinstance(source, os.PathLike) else name):  # a path's errors have its name
            content = encode_picture(source)
        key = _cache_key(content, max_tiles, cache_salt)
        for page in find_pages(content, name):
            page_key = key + b"%d" % page if page else key
            if (image := self.get(page_key)) is None:
                with self.decode_slots:
                    image = self.add(page_key, load_picture(content, name, page), max_tiles)
            yield image

    def get(self, key: bytes) -> ImageInput | None:
        with self._lock:
            return self._images.get(key)

    def add(self, key: bytes, picture: Image, max_tiles: int) -> ImageInput:
        image = ImageInput(key, self._family.tile_image(picture, max_tiles), self._family)
        with self._lock:
            if image.num_tiles > self._images.maxsize:
                return image
            return self._images.setdefault(key, image)  # another thread may have been faster


class FrameFilter:
    """Replaces a video frame with the last new one if they barely differ. A slow change thus adds up."""

    def __init__(self, cache: EncoderCache, max_tiles: int, min_change: float, cache_salt: str) -> None:
        self._cache, self._max_tiles, self._min_change = cache, max_tiles, min_change
        self._cache_salt = cache_salt
        self._last: tuple[ImageInput, Thumbnail] | None = None

    def load(self, frame: Picture) -> tuple[ImageInput, bool]:
        """The picture to use for this frame, and whether it is an earlier one that differs a little."""
        content, last = encode_picture(frame), self._last
        key = _cache_key(content, self._max_tiles, self._cache_salt)
        if last is not None and last[0].key == key:
            return last[0], False
        with self._cache.decode_slots:
            picture = load_picture(content)
            thumbnail = Thumbnail(picture)
            if last is not None and self._min_change and thumbnail.resembles(last[1], self._min_change):
                return last[0], True
            image = self._cache.get(key) or self._cache.add(key, picture, self._max_tiles)
        self._last = image, thumbnail
        return image, False


def _cache_key(content: bytes | RawFrame, max_tiles: int, cache_salt: str) -> bytes:
    if isinstance(content, bytes):
        return hashlib.sha256(content).digest() + repr((cache_salt, max_tiles)).encode()
    shape = (cache_salt, max_tiles, content.width, content.height, content.layout)
    return hashlib.sha256(content.data).digest() + repr(shape).encode()


def keep_diverse(tiles: Sequence[Tensor], share: float) -> list[Tensor]:
    """A diverse share of a picture's tokens, in order: the first stage of ToDRE (arXiv:2505.18757).

    They are chosen over the whole picture, so a tile may keep none. ToDRE starts from the token that the
    class token attends to most. SigLIP has none, so this starts from the token nearest to the mean. The
    second stage, which drops visual tokens in the decoder's last layers, is left out.
    """
    directions = normalize(torch.cat(list(tiles)).float()).cpu()  # [tokens, width]
    similarities = directions @ directions.T
    to_kept = torch.zeros(len(directions))  # summed similarity to the kept tokens; infinite for those
    token = int(similarities.sum(1).argmax())
    for _ in range(math.ceil(share * len(directions))):
        to_kept += similarities[token]
        to_kept[token] = torch.inf
        token = int(to_kept.argmin())
    masks = torch.split(to_kept.isinf().to(tiles[0].device), [len(tile) for tile in tiles])
    return [tile[mask] for tile, mask in zip(tiles, masks, strict=True)]
