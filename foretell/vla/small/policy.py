"""A small policy's file, on the shared decoder."""

from collections.abc import Generator, Sequence

import torch
from PIL.Image import Image, new
from torch import Tensor

from foretell.api.errors import ModelError, OptionError
from foretell.kernels import Backend
from foretell.models.llama import Llama
from foretell.models.weights import Weights
from foretell.vla.actions import ActionSpace
from foretell.vla.policy import Encode, Prompt
from foretell.vla.small.network import Network
from foretell.vla.small.shape import SIDE, Shape, squash

_KV_ROWS = 8192


def restore(name: str, weights: Weights) -> tuple[Shape, Network]:
    try:
        network = Network(shape := Shape(**weights.settings))
        network.load_state_dict(weights.tensors)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"{name} does not hold a whole policy: {error}") from error
    return shape, network


class SmallPolicy:
    def __init__(self, name: str, weights: Weights, backend: Backend) -> None:
        self._shape, network = shape, _ = restore(name, weights)
        network.requires_grad_(False)
        self.name, self.cameras, self.state_size = name, tuple(shape.cameras), len(shape.state_mean)
        self.horizon = self.most_horizon = shape.horizon
        checkpoint = network.blocks.as_checkpoint(name, network.embeddings(), network.head.weight, _KV_ROWS)
        self.decoder = Llama(checkpoint, backend, _KV_ROWS)
        self.offsets: Tensor | None = backend.place(network.slots)
        self._senses = network.senses.to(backend.device)

    def blank(self) -> Encode:
        pictures = [new("RGB", (SIDE, SIDE))] * len(self.cameras)
        return self.prepare(pictures, self._shape.instructions[0], self._shape.state_mean)

    def action_space(self, norm_key: str | None) -> ActionSpace:
        if norm_key is not None:
            raise OptionError(f"norm_key {norm_key!r} is unknown: {self.name} has one set of statistics")
        return self._shape.space

    def prepare(self, images: Sequence[Image], instruction: str, state: Sequence[float]) -> Encode:
        pixels, words, standard = squash(images), self._shape.spell(instruction), self._shape.standard(state)

        def encode() -> Generator[None, None, Prompt]:
            yield
            backend = self.decoder.backend
            inputs = torch.from_numpy(pixels), torch.tensor(words), torch.from_numpy(standard).float()
            parts = self._senses(*(part[None].to(backend.device) for part in inputs))
            return Prompt(*(backend.place(part[0]) for part in parts))

        return encode
