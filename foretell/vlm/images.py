"""Pictures on their way through the vision encoder, and the cache that encodes each tile once."""

import hashlib
import math
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch
from cachetools import LRUCache
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import normalize

from foretell.decoding.encoding import ItemEncoder
from foretell.decoding.jobs import AwaitJobs, Job
from foretell.media.picture import RawFrame, load_picture
from foretell.vlm.family import Family, ImageEmbeddings, TiledImage
from foretell.vlm.merging import TileInput
from foretell.vlm.tiling import Grid, choose_grid, cut_tiles

_MAX_DECODED = 2  # pictures at a time, since the largest take a gigabyte each


class TileOptions(NamedTuple):
    """All that decides a picture's embeddings, besides its pixels."""

    max_tiles: int
    adaptive: bool = False
    """Whether the picture's content chooses the tiles. If not, they are the stock processor's."""
    merge_blank: bool = False
    keep_visual: float = 1.0


class Page(NamedTuple):
    """A picture that is not decoded yet, or one page of a TIFF."""

    content: bytes | RawFrame
    key: bytes
    """`content_key(content)`. It is computed once for all the pages of a file."""
    number: int
    name: str | None
    """For error messages."""


class Tile:
    """One tile's input to the encoder, and later its embeddings. Pictures share the tiles they have alike."""

    def __init__(self, source: TileInput, tokens_per_tile: int) -> None:
        digest = hashlib.sha256(source.pixels.data)
        for array in (source.groups, source.kept):
            digest.update(b"|" if array is None else array.tobytes() + b"|")
        self.key = digest.digest()
        self.num_tokens = tokens_per_tile if source.kept is None else int(source.kept.sum())
        self.is_merged = source.groups is not None or source.kept is not None
        self.pending = source if self.num_tokens else None
        self.embeddings = torch.empty(0, 0)  # [num_tokens, width], once it is not pending
        self.attempt: Future[None] | None = None
        """The latest attempt to encode it. It is done once its job has finished or given up."""


class ImageInput:
    """One picture's encoder state, shared by every request that uses the picture."""

    def __init__(
        self,
        tiles: Sequence[Tile],
        columns: int,
        options: TileOptions,
        family: Family,
        encoder: ItemEncoder[TileInput, Tensor],
    ) -> None:
        self.tiles, self._columns, self._options = tiles, columns, options
        self._encoder, self._family = encoder, family

    def with_tiles(self, tiles: Sequence[Tile]) -> "ImageInput":
        return ImageInput(tiles, self._columns, self._options, self._family, self._encoder)

    @property
    def lossy(self) -> set[str]:
        """The names of what sets this picture's embeddings apart from the stock processor's."""
        options = self._options
        applied = {
            "tiles": options.adaptive or options.max_tiles < self._family.max_tiles,
            "merge_blank": options.merge_blank and any(tile.is_merged for tile in self.tiles),
            "keep_visual": options.keep_visual < 1,
        }
        return {name for name, applies in applied.items() if applies}

    def encode(self) -> Job[int]:
        """Encode the pending tiles, in batches with other jobs' tiles. Returns how many this job encoded.

        It waits for a tile that another job has begun, and takes it over if that job is cancelled or fails.
        """
        count = 0
        while pending := {tile: tile.pending for tile in self.tiles if tile.pending}:
            tiles = [tile for tile in pending if tile.attempt is None or tile.attempt.done()]
            if not (tiles := tiles[: self._encoder.batch_frames]):
                yield AwaitJobs([tile.attempt for tile in pending if tile.attempt][:1])
                continue
            attempt = Future[None]()
            for tile in tiles:
                tile.attempt = attempt
            try:
                encoded = yield from self._encoder([pending[tile] for tile in tiles])
                for tile, rows in zip(tiles, encoded, strict=True):
                    tile.embeddings, tile.pending = rows, None
            finally:
                attempt.set_result(None)
            count += len(tiles)
        return count

    def embeddings(self) -> ImageEmbeddings:
        """Call it after `encode`."""
        keys, rows = [tile.key for tile in self.tiles], [tile.embeddings for tile in self.tiles]
        if (count := self._whole_tokens) < len(rows[-1]):
            keys[-1], rows[-1] = keys[-1] + b"%d" % count, keep_diverse(rows[-1], count)
        return ImageEmbeddings(keys, rows, self._columns)

    def dummy_embeddings(self) -> ImageEmbeddings:
        """As many tokens as `embeddings` will have, so that a prompt can be measured before any encoding."""
        counts = [*(tile.num_tokens for tile in self.tiles[:-1]), self._whole_tokens]
        return ImageEmbeddings(counts, [torch.empty(count, 0) for count in counts], self._columns)

    @property
    def _whole_tokens(self) -> int:
        """The whole picture's tile is thinned only if `keep_visual` leaves less than one tile in all."""
        size = self._family.tokens_per_tile
        return min(math.ceil(self._options.keep_visual * len(self.tiles) * size), size)


class EncoderCache:
    """Recent pictures and tiles by content. Any thread may use it, and decodes and tiles its own pictures."""

    def __init__(self, family: Family, capacity_tiles: int) -> None:
        self._family, self._encoder = family, ItemEncoder(family.encode_batch, family.batch_tiles)
        self._images = LRUCache[Hashable, ImageInput](
            capacity_tiles, getsizeof=lambda image: len(image.tiles)
        )
        self._tiles = LRUCache[tuple[str, bytes], Tile](capacity_tiles)
        self._lock = threading.Lock()
        self.decode_slots = threading.Semaphore(_MAX_DECODED)
        """Hold one while a decoded picture is in memory."""

    def load(self, page: Page, options: TileOptions, cache_salt: str) -> ImageInput:
        key = cache_salt, page.key, page.number, options
        with self._lock:
            if (image := self._images.get(key)) is not None:
                return image
        with self.decode_slots:
            image = self.prepare(load_picture(page.content, page.name, page.number), options, cache_salt)
        with self._lock:
            if len(image.tiles) > self._images.maxsize:
                return image
            return self._images.setdefault(key, image)  # another thread may have been faster

    def prepare(self, picture: Image, options: TileOptions, cache_salt: str = "") -> ImageInput:
        """Tile a decoded picture. `FrameFilter` takes the same steps itself, to keep a video's grid."""
        tiled = self.cut(picture, self.choose_grid(picture, options), options)
        return self.assemble(tiled, options, cache_salt)

    def choose_grid(self, picture: Image, options: TileOptions) -> Grid | None:
        return choose_grid(picture, self._family.tile_size, options.max_tiles) if options.adaptive else None

    def cut(self, picture: Image, grid: Grid | None, options: TileOptions) -> TiledImage:
        if not options.adaptive:
            return self._family.tile_image(picture, options.max_tiles)
        return TiledImage(cut_tiles(picture, grid, self._family.tile_size), grid.columns if grid else 0)

    def assemble(self, tiled: TiledImage, options: TileOptions, cache_salt: str) -> ImageInput:
        """A picture whose tiles are the cached ones, where those are the same."""
        sources = self._family.merger.merge(tiled.tiles, options.merge_blank, options.keep_visual)
        tiles = [Tile(source, self._family.tokens_per_tile) for source in sources]
        with self._lock:
            tiles = [self._tiles.setdefault((cache_salt, tile.key), tile) for tile in tiles]
        return ImageInput(tiles, tiled.columns, options, self._family, self._encoder)


def content_key(content: bytes | RawFrame) -> bytes:
    if isinstance(content, bytes):
        return hashlib.sha256(content).digest()
    shape = content.width, content.height, content.layout
    return hashlib.sha256(content.data).digest() + repr(shape).encode()


def keep_diverse(tokens: Tensor, count: int) -> Tensor:
    """So many diverse rows of [tokens, width], in order: the first stage of ToDRE (arXiv:2505.18757).

    ToDRE starts from the token that the class token attends to most. SigLIP has none, so this starts from the
    token nearest to the mean. The second stage, which drops visual tokens in the decoder, is left out.
    """
    directions = normalize(tokens.float()).cpu()
    similarities = directions @ directions.T
    to_kept = torch.zeros(len(directions))  # summed similarity to the kept tokens; infinite for those
    token = int(similarities.sum(1).argmax())
    for _ in range(count):
        to_kept += similarities[token]
        to_kept[token] = torch.inf
        token = int(to_kept.argmin())
    return tokens[to_kept.isinf().to(tokens.device)]
