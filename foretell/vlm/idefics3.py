"""The Idefics3 family, which SmolVLM belongs to: its tiles, its connector and its chat template."""

import math
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.kernels import Backend, LinearWeights, Rounding
from foretell.models.checkpoint import Checkpoint
from foretell.models.vit import Siglip
from foretell.models.weight_cache import cached_linear
from foretell.vlm.family import ImageEmbeddings, SpecialToken, TemplatePart, TiledImage, TilePlaceholder, Turn
from foretell.vlm.merging import PatchMerger, TileInput
from foretell.vlm.tiling import split_tiles

_FAKE_TOKEN = SpecialToken("<fake_token_around_image>")


class Idefics3:
    image_token = SpecialToken("<image>")

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self._encoder = Siglip(checkpoint, "model.vision_model.", checkpoint.config["vision_config"], backend)
        self._scale_factor: int = checkpoint.config.get("scale_factor", 2)
        connector = LinearWeights(
            checkpoint["model.connector.modality_projection.proj.weight"],
            rounding=Rounding(block_scales=True),
        )
        self._connector = cached_linear(checkpoint, backend, "connector", lambda: connector)
        processor = checkpoint.json("preprocessor_config.json")
        if processor["max_image_size"]["longest_edge"] != self._encoder.image_size:
            raise ModelError(f"the processor and vision tower of {checkpoint.name} differ in tile size")
        self._longest_edge: int = processor["size"]["longest_edge"]
        self._resampling = Resampling(processor.get("resample", Resampling.LANCZOS))
        self._mean, self._std = (torch.tensor(processor[key]) for key in ("image_mean", "image_std"))
        # Idefics3 opens with its tokenizer's first token, and SmolVLM with its template's.
        bos = checkpoint.json("tokenizer_config.json")["bos_token"]
        self._bos = SpecialToken(bos if isinstance(bos, str) else bos["content"])
        # Older checkpoints have no tokens for the tiles' labels, and read them as text.
        self._added_tokens = {token["content"] for token in checkpoint.json("tokenizer.json")["added_tokens"]}
        self.max_tiles = math.ceil(self._longest_edge / self._encoder.image_size) ** 2 + 1
        self.tokens_per_tile = (self._encoder.grid_size // self._scale_factor) ** 2
        self.tile_size = self._encoder.image_size
        # One tile keeps a CPU's matrix units busy, and a batch would only make other streams wait longer.
        self.batch_tiles = 1 if backend.device.type == "cpu" else self.max_tiles
        self.merger = PatchMerger(
            self._encoder.patch_size,
            self._encoder.grid_size,
            self._scale_factor,
            self._encoder.registers.numpy(),
        )

    def tile_image(self, image: Image, max_tiles: int) -> TiledImage:
        """The finest grid that fits, then the whole picture. The resizes are the stock processor's."""
        size = self.tile_size
        for across in range(math.ceil(self._longest_edge / size), 1, -1):
            fitted = _fit_longest_edge(image.size, min(across * size, self._longest_edge))
            columns, rows = (math.ceil(edge / size) for edge in fitted)
            if columns * rows < max_tiles:
                grid = self._resize(image, fitted, (columns * size, rows * size))
                whole = np.array(self._resize(grid, (size, size)))
                return TiledImage([*split_tiles(grid, size), whole], columns)
        fitted = _fit_longest_edge(image.size, self._longest_edge)
        return TiledImage([np.array(self._resize(image, fitted, (size, size)))], 0)

    def _resize(self, image: Image, *sizes: tuple[int, int]) -> Image:
        for size in sizes:
            image = image.resize(size, self._resampling)
        return image

    def encode_batch(self, tiles: Sequence[TileInput]) -> Generator[None, None, list[Tensor]]:
        encoded = yield from self._encoder.encode_batch(
            [(torch.from_numpy(tile.pixels) / 255 - self._mean) / self._std for tile in tiles],
            [None if tile.groups is None else torch.from_numpy(tile.groups) for tile in tiles],
        )
        side, cells = self._encoder.grid_size // self._scale_factor, []
        for tile, patches in zip(tiles, encoded, strict=True):
            # Pixel shuffle: each square of `scale_factor` by `scale_factor` patches becomes one token.
            squares = patches.view(side, self._scale_factor, side, -1).transpose(1, 2).reshape(side**2, -1)
            cells.append(squares if tile.kept is None else squares[torch.from_numpy(tile.kept)])
        return list(torch.split(self._connector(torch.cat(cells)), [len(rows) for rows in cells]))

    def apply_chat_template(self, turns: Sequence[Turn]) -> list[TemplatePart]:
        template: list[TemplatePart] = [self._bos]
        for role, parts in turns:
            template.append(role.capitalize() + (":" if isinstance(parts[0], ImageEmbeddings) else ": "))
            for part in parts:
                template += [part] if isinstance(part, str) else self._image_parts(part)
            template += [SpecialToken("<end_of_utterance>"), "\n"]
        return [*template, "Assistant:"]

    def _image_parts(self, image: ImageEmbeddings) -> Iterator[TemplatePart]:
        whole = len(image.tiles) - 1  # the last tile shows the whole picture
        for tile in range(whole):
            row, column = divmod(tile, image.columns)
            label = self._label(f"<row_{row + 1}_col_{column + 1}>")
            yield from (_FAKE_TOKEN, label, TilePlaceholder(image, tile))
            if column + 1 == image.columns:
                yield "\n\n" if tile + 1 == whole else "\n"
        yield from (_FAKE_TOKEN, self._label("<global-img>"), TilePlaceholder(image, whole), _FAKE_TOKEN)

    def _label(self, name: str) -> TemplatePart:
        return SpecialToken(name) if name in self._added_tokens else name


def _fit_longest_edge(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """(width, height) with this longest edge, and the other one even."""
    width, height = size
    other = int(longest / (width / height) if width >= height else longest * (width / height))
    other = max(other + other % 2, 1)
    return (longest, other) if width >= height else (other, longest)
