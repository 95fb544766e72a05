"""A small policy's file, on the shared decoder."""

from collections.abc import Generator, Sequence

import torch
from PIL.Image import Image, new
from torch import Tensor

from foretell.api.errors import ModelError, OptionError
from foretell.kernels import Backend
from foretell.models.checkpoint import Assembled
from foretell.models.llama import Llama
from foretell.training.weights import Weights
from foretell.vla.actions import ActionSpace
from foretell.vla.policy import Encode, Prompt
from foretell.vla.small.network import Network
from foretell.vla.small.shape import EPS, HEAD_SIZE, SIDE, THETA, Shape, squash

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
        self.decoder = Llama(_as_llama(name, shape, network), backend, _KV_ROWS)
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


def _as_llama(name: str, shape: Shape, network: Network) -> Assembled:
    ones = torch.ones(shape.width)
    tensors = {
        "model.embed_tokens.weight": network.embeddings(),
        "model.norm.weight": ones,
        "lm_head.weight": network.head.weight,
    }
    for number, block in enumerate(network.blocks):
        qkv, out, up, down = block.parameters()
        parts = {
            **{f"self_attn.{x}_proj": rows for x, rows in zip("qkvo", [*qkv.chunk(3), out], strict=True)},
            **{
                f"mlp.{x}_proj": rows
                for x, rows in zip(("gate", "up", "down"), [*up.chunk(2), down], strict=True)
            },
            "input_layernorm": ones,
            "post_attention_layernorm": ones,
        }
        tensors |= {f"model.layers.{number}.{part}.weight": rows for part, rows in parts.items()}
    config = {
        "model_type": "llama",
        "hidden_size": shape.width,
        "num_attention_heads": shape.width // HEAD_SIZE,
        "num_hidden_layers": shape.layers,
        "rms_norm_eps": EPS,
        "rope_theta": THETA,
        "max_position_embeddings": _KV_ROWS,
    }
    return Assembled(name, config, tensors)
