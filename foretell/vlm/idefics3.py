"""The Idefics3 family, which SmolVLM belongs to: its tiles, its connector and its chat template."""

import math
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from foretell.api.errors import ModelError
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.vit import Siglip
from foretell.vlm.family import Piece, Sight, Slot, Special, Tiles, Turn

_EDGE = Special("<fake_token_around_image>")


class Idefics3:
    placeholder = Special("<image>")

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self._tower = Siglip(checkpoint, "model.vision_model.", checkpoint.config["vision_config"], backend)
        self._shuffle: int = checkpoint.config.get("scale_factor", 2)
        self._connector = backend.linear(checkpoint["model.connector.modality_projection.proj.weight"])
        processor = checkpoint.json("preprocessor_config.json")
        if processor["max_image_size"]["longest_edge"] != self._tower.image_size:
            raise ModelError(f"the processor and vision tower of {checkpoint.name} differ in tile size")
        self._longest: int = processor["size"]["longest_edge"]
        self._resampling = Resampling(processor.get("resample", Resampling.LANCZOS))
        self._mean, self._std = (torch.tensor(processor[key]) for key in ("image_mean", "image_std"))
        # Idefics3 opens with its tokenizer's first token, and SmolVLM with its template's.
        start = checkpoint.json("tokenizer_config.json")["bos_token"]
        self._start = Special(start if isinstance(start, str) else start["content"])
        # Older checkpoints have no tokens for the tiles' labels, and read them as text.
        self._specials = {token["content"] for token in checkpoint.json("tokenizer.json")["added_tokens"]}
        self.most_tiles = math.ceil(self._longest / self._tower.image_size) ** 2 + 1
        self.tile_tokens = (self._tower.grid_size // self._shuffle) ** 2

    def cut(self, picture: Image, budget: int) -> Tiles:
        """The finest grid that fits, then the whole picture. The resizes are the stock processor's."""
        size = self._tower.image_size
        for across in range(math.ceil(self._longest / size), 1, -1):
            fitted = _fit(picture.size, min(across * size, self._longest))
            columns, rows = (math.ceil(edge / size) for edge in fitted)
            if columns * rows < budget:
                grid = self._resize(picture, fitted, (columns * size, rows * size))
                cells = np.array(grid).reshape(rows, size, columns, size, 3).swapaxes(1, 2)
                whole = np.array(self._resize(grid, (size, size)))
                return Tiles([*cells.reshape(-1, size, size, 3), whole], columns)
        return Tiles([np.array(self._resize(picture, _fit(picture.size, self._longest), (size, size)))], 0)

    def _resize(self, picture: Image, *sizes: tuple[int, int]) -> Image:
        for size in sizes:
            picture = picture.resize(size, self._resampling)
        return picture

    def encode(self, tile: np.ndarray) -> Generator[None, None, Tensor]:
        patches = yield from self._tower.encode((torch.from_numpy(tile) / 255 - self._mean) / self._std)
        side = self._tower.grid_size // self._shuffle
        squares = patches.view(side, self._shuffle, side, -1).transpose(1, 2)
        return self._connector(squares.reshape(side * side, -1))

    def spell(self, turns: Sequence[Turn]) -> list[Piece]:
        pieces: list[Piece] = [self._start]
        for role, parts in turns:
            pieces.append(role.capitalize() + (":" if isinstance(parts[0], Sight) else ": "))
            for part in parts:
                pieces += [part] if isinstance(part, str) else self._picture(part)
            pieces += [Special("<end_of_utterance>"), "\n"]
        return [*pieces, "Assistant:"]

    def _picture(self, sight: Sight) -> Iterator[Piece]:
        whole = len(sight.embeddings) - 1
        for tile in range(whole):
            row, column = divmod(tile, sight.columns)
            yield from (_EDGE, self._label(f"<row_{row + 1}_col_{column + 1}>"), Slot(sight, tile))
            if column + 1 == sight.columns:
                yield "\n\n" if tile + 1 == whole else "\n"
        yield from (_EDGE, self._label("<global-img>"), Slot(sight, whole), _EDGE)

    def _label(self, name: str) -> Piece:
        return Special(name) if name in self._specials else name


def _fit(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """(width, height) with this longest edge, and the other one even."""
    width, height = size
    other = int(longest / (width / height) if width >= height else longest * (width / height))
    other = max(other + other % 2, 1)
    return (longest, other) if width >= height else (other, longest)
