"""Foretell's own policy: a small convolutional encoder and Llama decoder, trained from scratch.

Its file stores tensors and settings under the names of the modules' attributes and the config's fields.
"""

import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, Resampling, new
from torch import Tensor, nn
from torch.nn import functional

from foretell.api.errors import InputError, ModelError, OptionError
from foretell.decoding.encoding import ItemEncoder
from foretell.decoding.jobs import complete
from foretell.kernels import Backend
from foretell.models.llama import Llama
from foretell.models.small_llama import Blocks, rms_norm
from foretell.models.weights import SHIPPED_FOLDER, Weights
from foretell.vla.policy import BATCH_PICTURES, BINS, ActionSpace, Encoding, PromptEmbeddings
from foretell.vla.profile import RobotProfile

KIND = "policy"
SIDE, GRID = 96, 3
"""Along a picture's edge: its pixels, and its tokens."""

_PATCH, _STEM_WIDTH, _NORM_GROUPS = 4, 32, 8
_BIN_FREQUENCIES = 3
_KV_ROWS = 8192
_MAX_LISTED = 12  # instructions in an error


def policy_file(name: str) -> Path | None:
    """The file of a shipped policy, or of one from `foretell train`."""
    if name in ("metaworld", "metaworld-distilled", "metaworld-vlm"):
        return SHIPPED_FOLDER / f"policy-{name}.safetensors"
    path = Path(name).expanduser()
    return path if path.is_file() or path.suffix == ".safetensors" else None


@dataclass(frozen=True)
class PolicyConfig:
    """What a small policy reads and generates, and its sizes."""

    cameras: Sequence[str]
    instructions: Sequence[str]
    """As `normalize_instruction` gives them."""
    state_mean: Sequence[float]
    state_deviation: Sequence[float]
    low: Sequence[float]
    high: Sequence[float]
    """The values of each dimension's first and last bins."""
    grippers: Sequence[int]
    horizon: int = 8
    width: int = 128
    inner: int = 256
    layers: int = 3
    profile: Mapping[str, Any] | None = None
    """A `RobotProfile`. A file from Foretell 0.1.0 has none."""

    @cached_property
    def space(self) -> ActionSpace:
        bins = self.low, self.high, self.grippers
        if self.profile is None:
            return ActionSpace.uniform(
                *bins, RobotProfile.infer(self.state_mean, self.state_deviation, *bins)
            )
        return ActionSpace.from_settings(*bins, self.profile)

    @cached_property
    def instruction_tokens(self) -> dict[str, list[int]]:
        """Each instruction with one token a word, all padded with 0 to one length."""
        split = [instruction.split() for instruction in self.instructions]
        ids = {word: n for n, word in enumerate(sorted({word for words in split for word in words}), 1)}
        length = max(1, *map(len, split))
        return {" ".join(words): [0] * (length - len(words)) + [ids[w] for w in words] for words in split}

    def tokenize(self, instruction: str) -> list[int]:
        """Refuses an instruction that was not in the training data, which would move the robot at random."""
        if (tokens := self.instruction_tokens.get(normalize_instruction(instruction))) is None:
            known = ", ".join(map(repr, self.instructions[:_MAX_LISTED]))
            more = " and more" * (len(self.instructions) > _MAX_LISTED)
            raise InputError(f"instruction {instruction!r} is not one that this policy knows: {known}{more}")
        return tokens

    def standardize(self, states: Sequence[float] | np.ndarray) -> np.ndarray:
        """With a last column of 1, so that there is a column even if there is no state."""
        standardized = (np.asarray(states) - self.state_mean) / self.state_deviation
        return np.concatenate([standardized, np.ones((*standardized.shape[:-1], 1))], -1)


def normalize_instruction(instruction: str) -> str:
    return " ".join(re.findall(r"\w+", instruction.casefold()))


def resize_images(images: Sequence[Image]) -> np.ndarray:
    """uint8 [cameras, SIDE, SIDE, 3]"""
    return np.stack([np.asarray(image.resize((SIDE, SIDE), Resampling.BILINEAR)) for image in images])


class ObservationEncoder(nn.Module):
    """From pictures, words and state to the decoder's prompt. Training and serving run this same module."""

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        width, state_size = config.width, len(config.state_mean) + 1
        self.stem = nn.Linear(3 * _PATCH**2, _STEM_WIDTH)
        # A position embedding: convolutions cannot tell where they are, and a robot needs to know.
        self.place = nn.Linear(2, _STEM_WIDTH, bias=False)
        layers = ((_STEM_WIDTH, 64, 2), (64, 64, 1), (64, width, 2), (width, width, 2))
        self.convolutions = nn.ModuleList(nn.Conv2d(a, b, 3, stride, 1) for a, b, stride in layers)
        self.norms = nn.ModuleList(nn.GroupNorm(_NORM_GROUPS, b) for _, b, _ in layers)
        self.project = nn.Linear(width, width)
        self.cells = nn.Parameter(0.5 * torch.randn(len(config.cameras) * GRID**2, width))  # of visual tokens
        self.words = nn.Embedding(1 + max(map(max, config.instruction_tokens.values())), width)
        self.state = nn.Sequential(nn.Linear(state_size, width), nn.GELU(), nn.Linear(width, width))
        axis = torch.linspace(-1, 1, SIDE // _PATCH)
        self.coordinates: Tensor
        self.register_buffer("coordinates", torch.cartesian_prod(axis, axis), persistent=False)

    def forward(self, pixels: Tensor, words: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`pixels` is [batch, cameras, SIDE, SIDE, 3], from 0 to 255. Each result is [batch, rows, width]."""
        side = SIDE // _PATCH
        patches = (pixels / 64 - 2).view(-1, side, _PATCH, side, 3 * _PATCH).transpose(2, 3)
        x = self.stem(patches.reshape(-1, side**2, 3 * _PATCH**2)) + self.place(self.coordinates)
        x = functional.gelu(x).view(-1, side, side, _STEM_WIDTH).permute(0, 3, 1, 2)
        for convolution, group_norm in zip(self.convolutions, self.norms, strict=True):
            x = functional.relu(group_norm(convolution(x)))
        visual = self.project(x.permute(0, 2, 3, 1).reshape(len(pixels), len(self.cells), -1)) + self.cells
        return self.words(words), visual, 4 * self.state(state)[:, None]


class PolicyNetwork(nn.Module):
    """The policy as it is trained. `SmallPolicy` runs the same weights on the shared decoder."""

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        self.senses = ObservationEncoder(config)
        self.bins = nn.Linear(_BIN_FREQUENCIES, config.width, bias=False)
        self.slots = nn.Parameter(torch.randn(config.horizon * len(config.low), config.width))  # positions
        self.blocks = Blocks(config.width, config.inner, config.layers)
        self.head = nn.Linear(config.width, BINS, bias=False)

    def embeddings(self) -> Tensor:
        """[BINS, width]. Near bins are near vectors, so a guess that is a bin off changes little after it."""
        frequencies = torch.arange(1, _BIN_FREQUENCIES + 1)
        angles = torch.linspace(0, torch.pi, BINS)[:, None] * frequencies
        embeddings: Tensor = self.bins((angles.cos() / frequencies).to(self.slots.device))
        return embeddings

    def forward(self, prompt: Tensor, tokens: Tensor) -> Tensor:
        """[batch, tokens, BINS]: the logits of each of `tokens`, given those before it."""
        x = torch.cat([prompt, self.embeddings()[tokens[:, :-1]] + self.slots[:-1]], 1)
        *_, x = self.blocks.outputs(x)
        logits: Tensor = self.head(rms_norm(x[:, -tokens.shape[1] :]))
        return logits.float()


def load_network(name: str, weights: Weights) -> tuple[PolicyConfig, PolicyNetwork]:
    try:
        network = PolicyNetwork(config := PolicyConfig(**weights.settings))
        network.load_state_dict(weights.tensors)
        if len(config.space.profile.state_low) != len(config.state_mean):
            raise ValueError("its profile is of another state")
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"{name} does not hold a whole policy: {error}") from error
    return config, network


_Inputs = tuple[np.ndarray, list[int], np.ndarray]  # one observation's pixels, words and state


class SmallPolicy:
    def __init__(self, name: str, weights: Weights, backend: Backend) -> None:
        config, network = load_network(name, weights)
        network.requires_grad_(False)
        if config.profile is None:
            config.space.profile.warn_if_unmeasured(name, config.grippers)
        self.name, self.cameras, self.state_size = name, tuple(config.cameras), len(config.state_mean)
        self.horizon = self.max_horizon = config.horizon
        checkpoint = network.blocks.as_checkpoint(name, network.embeddings(), network.head.weight, _KV_ROWS)
        self.decoder = Llama(checkpoint, backend, _KV_ROWS)
        self.action_positions: Tensor | None = backend.place(network.slots)
        self._config, self._senses = config, network.senses.to(backend.device)
        self._encoder = ItemEncoder(self._encode_batch, BATCH_PICTURES[backend.device.type])
        pixels = np.zeros((len(self.cameras), SIDE, SIDE, 3), np.uint8)
        blank = pixels, config.tokenize(config.instructions[0]), config.standardize(config.state_mean)
        for size in range(2, self._encoder.batch_frames + 1):  # cuDNN builds a plan for each size of batch
            complete(self._encode_batch([blank] * size))

    def action_space(self, norm_key: str | None) -> ActionSpace:
        if norm_key is not None:
            raise OptionError(f"norm_key {norm_key!r} is unknown: {self.name} has one set of statistics")
        return self._config.space

    def preprocess(self, images: Sequence[Image], instruction: str, state: Sequence[float]) -> Encoding:
        config = self._config
        return self._encode((resize_images(images), config.tokenize(instruction), config.standardize(state)))

    def dummy_input(self) -> Encoding:
        images = [new("RGB", (SIDE, SIDE))] * len(self.cameras)
        return self.preprocess(images, self._config.instructions[0], self._config.state_mean)

    def _encode(self, inputs: _Inputs) -> Encoding:
        return (yield from self._encoder([inputs]))[0]

    def _encode_batch(self, inputs: Sequence[_Inputs]) -> Generator[None, None, list[PromptEmbeddings]]:
        yield from ()  # The whole network is one short slice.
        backend = self.decoder.backend
        pixels, words, states = (torch.from_numpy(np.array(part)) for part in zip(*inputs, strict=True))
        parts = self._senses(*(part.to(backend.device) for part in (pixels, words, states.float())))
        return [*map(PromptEmbeddings, *map(backend.place, parts))]
