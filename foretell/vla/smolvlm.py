"""A policy on a pretrained SmolVLM: the first layers of its vision tower and decoder, and a trained adapter.

The decoder reads the instruction, the pictures' tokens and a summary token, and writes action bins.
The policy's file holds the adapter alone, under the names of the modules' attributes and the config's fields.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from PIL.Image import Image, Resampling, new
from torch import Tensor, nn
from torch.nn import functional

from foretell.api.errors import InputError, ModelError, OptionError
from foretell.decoding.encoding import ItemEncoder
from foretell.decoding.jobs import Job
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint, InMemoryCheckpoint
from foretell.models.llama import Llama, LlamaConfig
from foretell.models.small_llama import rms_norm
from foretell.models.vit import Siglip
from foretell.models.weights import Weights, fingerprint
from foretell.vla.policy import BATCH_PICTURES, BINS, ActionSpace, Encoding, PromptEmbeddings
from foretell.vla.small import normalize_instruction

MODEL_TYPES = ("idefics3", "smolvlm")
COMPONENTS = 64
"""The values that are kept of each patch's features."""
PROJECTIONS = {
    "qkv": ("input_layernorm", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
    "out": (None, ("self_attn.o_proj",)),
    "up": ("post_attention_layernorm", ("mlp.gate_proj", "mlp.up_proj")),
    "down": (None, ("mlp.down_proj",)),
}
"""A decoder layer's four matrices, each with the norm before it and the checkpoint's names of its parts."""

_TOWER = "model.vision_model."
_CELL = 4  # patches along the edge of a visual token's square, as in SmolVLM's pixel shuffle
_CELL_WIDTH, _SUMMARY_WIDTH, _SUMMARY_RANK = 64, 256, 96
_CELL_GAIN, _STATE_GAIN = 0.25, 8.0  # so that the many features do not drown the few values of the state
_INPUT_SCALE = 4.0  # of the trained embeddings, so that the first layers' outputs do not drown them
_INPUT_LEVELS, _INPUT_FREQUENCIES, _OUTPUT_FREQUENCIES = 8, 3, 32
_MAX_WORD_TOKENS = 256
_KV_ROWS = 8192


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    """What a policy keeps of its model, and what it reads and generates."""

    model: str
    """A hub name or a folder."""
    tower_layers: int
    layers: int
    image_size: int
    rank: int
    cameras: Sequence[str]
    needs_instruction: bool
    """Whether all of its training data had one."""
    state_mean: Sequence[float]
    state_deviation: Sequence[float]
    horizon: int
    low: Sequence[float]
    high: Sequence[float]
    grippers: Sequence[int]
    profile: Mapping[str, Any]

    @cached_property
    def space(self) -> ActionSpace:
        return ActionSpace.from_settings(self.low, self.high, self.grippers, self.profile)

    def standardize(self, states: Sequence[float] | np.ndarray) -> Tensor:
        """With a last column of 1, so that there is a column even if there is no state."""
        standardized = torch.from_numpy((np.asarray(states) - self.state_mean) / self.state_deviation)
        return functional.pad(standardized.float(), (0, 1), value=1.0)


class Backbone:
    """The pretrained parts of a policy, which training leaves as they are."""

    def __init__(self, name: str) -> None:
        self.checkpoint = checkpoint = Checkpoint(name)
        if (model_type := checkpoint.config.get("model_type")) not in MODEL_TYPES:
            raise ModelError(f"a policy is built on a SmolVLM, and {name} has the model_type {model_type!r}")
        self.config = LlamaConfig.from_checkpoint(checkpoint)
        self.tower_layers: int = checkpoint.config["vision_config"].get("num_hidden_layers", 12)
        self.tower_width, *_, patch_size = checkpoint[f"{_TOWER}embeddings.patch_embedding.weight"].shape
        self.cell_size = _CELL * patch_size
        """The pixels along the edge of a visual token's square."""
        # They stay on the CPU in the checkpoint's type, where only the rows that are looked up take memory.
        self.embeddings = checkpoint[f"{self.config.prefix}embed_tokens.weight"]
        self._tokenizer = checkpoint.tokenizer(split_special_tokens=True)
        bos = checkpoint.json("tokenizer_config.json")["bos_token"]
        self._bos = self._tokenizer.token_to_id(bos if isinstance(bos, str) else bos["content"]) or 0

    def tokenize(self, instruction: str) -> list[int]:
        """Its words, each after a space, so that a word has the same tokens wherever it stands."""
        text = "".join(f" {word}" for word in normalize_instruction(instruction).split())
        tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        if len(tokens) > _MAX_WORD_TOKENS:
            raise InputError(f"instruction has {len(tokens)} tokens, and at most {_MAX_WORD_TOKENS} fit")
        return [self._bos, *tokens]

    def projection(self, layer: int, name: str) -> Tensor:
        """fp32 [outputs, inputs]: one of `PROJECTIONS`, with the gains of its norm folded in."""
        (norm, parts), prefix = PROJECTIONS[name], f"{self.config.prefix}layers.{layer}."
        weight = torch.cat([self.checkpoint[f"{prefix}{part}.weight"] for part in parts]).float()
        return weight * self.checkpoint[f"{prefix}{norm}.weight"] if norm else weight


class Tower:
    """The first layers of the vision tower, with its position embeddings resampled to another image size."""

    def __init__(self, backbone: Backbone, layers: int, image_size: int, backend: Backend) -> None:
        base, grid = backbone.checkpoint, _CELL * image_size // backbone.cell_size

        def load(key: str) -> Tensor:
            if not key.endswith("position_embedding.weight"):
                return base[key]
            square = torch.unflatten(base[key].float().T, 1, (round(len(base[key]) ** 0.5), -1))
            return functional.interpolate(square[None], grid, mode="bilinear", antialias=True)[0].flatten(1).T

        resampled = InMemoryCheckpoint(base.name, base.config, base.names(), load, base)
        config = base.config["vision_config"] | {"num_hidden_layers": layers, "image_size": image_size}
        siglip, processor = Siglip(resampled, _TOWER, config, backend), base.json("preprocessor_config.json")
        self._across = grid // _CELL
        self._encoder = ItemEncoder[Tensor, Tensor](
            lambda images: siglip.encode_batch(images, [None] * len(images)),
            BATCH_PICTURES[backend.device.type],
        )
        self._mean, self._std = (torch.tensor(processor[key]) for key in ("image_mean", "image_std"))

    def encode(self, pixels: Tensor) -> Job[Tensor]:
        """From [cameras, side, side, 3] of 0 to 255, to fp32 [cameras * cells, a cell's patches, width]."""
        patches = torch.cat((yield from self._encoder([*(pixels / 255 - self._mean) / self._std])))
        cells = patches.view(len(pixels) * self._across, _CELL, self._across, -1).transpose(1, 2)
        return cells.reshape(-1, _CELL**2, patches.shape[1]).float()


def resize_images(images: Sequence[Image], side: int) -> np.ndarray:
    """uint8 [cameras, side, side, 3]"""
    return np.stack([np.asarray(image.resize((side, side), Resampling.BICUBIC)) for image in images])


class ObservationEncoder(nn.Module):
    """From the tower's features and the state to tokens. It replaces SmolVLM's connector."""

    def __init__(self, config: AdapterConfig, backbone: Backbone) -> None:
        super().__init__()
        cells = len(config.cameras) * (config.image_size // backbone.cell_size) ** 2
        width, inputs = backbone.config.hidden_size, _CELL**2 * COMPONENTS
        self.components: Tensor  # the principal components of the patches' features in the training data
        self.register_buffer("components", torch.zeros(COMPONENTS, backbone.tower_width))
        self.mean: Tensor
        self.register_buffer("mean", torch.zeros(cells * inputs))
        # Each cell has a matrix of its own, so that its token says where in the picture a thing is.
        self.cells = nn.Parameter(torch.randn(cells * _CELL_WIDTH, inputs) / inputs**0.5)
        self.project = nn.Linear(_CELL_WIDTH, width)
        self.summary = nn.Sequential(
            *(nn.Linear(_CELL_WIDTH + len(config.state_mean) + 1, _SUMMARY_WIDTH), nn.GELU()),
            *(nn.Linear(_SUMMARY_WIDTH, _SUMMARY_WIDTH), nn.GELU()),
            *(nn.Linear(_SUMMARY_WIDTH, _SUMMARY_RANK), nn.Linear(_SUMMARY_RANK, width)),
        )

    def reduce(self, features: Tensor) -> Tensor:
        """From the tower's output to [cells, values]. Nothing in it is trained, so training caches it."""
        return (features @ self.components.T).flatten(1) - self.mean.view(len(features), -1)

    def forward(self, reduced: Tensor, states: Tensor) -> Tensor:
        """[batch, cells + 1, width]: a token for each cell, and one that sums up the cells and the state."""
        cells = (
            torch.einsum("bci,coi->bco", reduced, self.cells.view(reduced.shape[1], _CELL_WIDTH, -1))
            * _CELL_GAIN
        )
        summary = self.summary(torch.cat([cells.mean(1), _STATE_GAIN * states], 1))
        return _INPUT_SCALE * rms_norm(torch.cat([self.project(cells), summary[:, None]], 1))


class LoRA(nn.Module):
    """A low-rank update of a matrix (arXiv:2106.09685). `gain` makes its steps relative to that matrix."""

    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        self.a = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        self.b = nn.Parameter(torch.zeros(rank, outputs))
        self.gain = weight.norm().item() / outputs**0.5


class Adapter(nn.Module):
    """All that is trained."""

    def __init__(self, config: AdapterConfig, backbone: Backbone) -> None:
        super().__init__()
        width = backbone.config.hidden_size
        self.senses = ObservationEncoder(config, backbone)
        self.lora = nn.ModuleDict(
            {
                f"{layer}_{name}": LoRA(backbone.projection(layer, name), config.rank)
                for layer in range(config.layers)
                for name in PROJECTIONS
            }
        )
        self.bins = nn.Parameter(0.1 * torch.randn(_INPUT_FREQUENCIES, width))
        self.slots = nn.Parameter(0.5 * torch.randn(config.horizon * len(config.low), width))
        self.head = nn.Parameter(torch.zeros(_OUTPUT_FREQUENCIES, width))

    def updates(self) -> Iterator[tuple[int, str, LoRA]]:
        """Each with its layer, and its name in `PROJECTIONS`."""
        for key, lora in self.lora.items():
            layer, name = key.split("_")
            yield int(layer), name, cast(LoRA, lora)

    def embeddings(self) -> Tensor:
        """[BINS, width]. The decoder writes 256 bins, and reads them back at 8 levels.

        So a Jacobi guess that is a few bins off mostly changes nothing after it, and iteration ends sooner.
        """
        levels = _cosines(_INPUT_LEVELS, _INPUT_FREQUENCIES).repeat_interleave(BINS // _INPUT_LEVELS, 0)
        return _INPUT_SCALE * levels.to(self.bins) @ self.bins

    def positions(self) -> Tensor:
        """[action tokens, width]: what is added to each one's embedding."""
        return _INPUT_SCALE * self.slots

    def lm_head(self) -> Tensor:
        """[BINS, width]. Logits are smooth curves over the bins, so one label teaches its neighbours too."""
        return _cosines(BINS, _OUTPUT_FREQUENCIES).to(self.head) @ self.head


def _cosines(points: int, count: int) -> Tensor:
    """[points, count]: half a period, a whole one and so on, each fainter than the last."""
    frequencies = torch.arange(1, count + 1)
    return (torch.linspace(0, torch.pi, points)[:, None] * frequencies).cos() / frequencies


def is_adapter(weights: Weights) -> bool:
    """Whether a policy's file is one of these, and not a small policy's."""
    return "model" in weights.settings


def load_adapter(name: str, weights: Weights) -> tuple[AdapterConfig, Backbone, Adapter]:
    try:
        config = AdapterConfig(**weights.settings)
        backbone = Backbone(config.model)
        if weights.fingerprint != fingerprint(backbone.checkpoint):
            raise ModelError(f"{name} was trained on {config.model}, whose weights have changed since")
        adapter = Adapter(config, backbone)
        adapter.load_state_dict(weights.tensors)
        if len(config.space.profile.state_low) != len(config.state_mean):
            raise ValueError("its profile is of another state")
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"{name} does not hold a whole policy: {error}") from error
    return config, backbone, adapter


class SmolVLMPolicy:
    def __init__(self, name: str, weights: Weights, backend: Backend) -> None:
        config, backbone, adapter = load_adapter(name, weights)
        adapter.requires_grad_(False)
        self.name, self.cameras, self.state_size = name, tuple(config.cameras), len(config.state_mean)
        self.horizon = self.max_horizon = config.horizon
        self.decoder = Llama(_merge(name, config, backbone, adapter), backend, _KV_ROWS)
        self.action_positions: Tensor | None = backend.place(adapter.positions())
        self._tower = Tower(backbone, config.tower_layers, config.image_size, backend)
        self._config, self._backbone, self._encoder = config, backbone, adapter.senses.to(backend.device)

    def action_space(self, norm_key: str | None) -> ActionSpace:
        if norm_key is not None:
            raise OptionError(f"norm_key {norm_key!r} is unknown: {self.name} has one set of statistics")
        return self._config.space

    def preprocess(self, images: Sequence[Image], instruction: str, state: Sequence[float]) -> Encoding:
        config, words = self._config, self._backbone.tokenize(instruction)
        if config.needs_instruction and len(words) == 1:
            raise InputError(
                f"instruction {instruction!r} has no words, and this policy needs to be told its task"
            )
        return self._encode(resize_images(images, config.image_size), words, config.standardize(state))

    def dummy_input(self) -> Encoding:
        return self.preprocess([new("RGB", (1, 1))] * len(self.cameras), "wait", self._config.state_mean)

    def _encode(self, pixels: np.ndarray, words: list[int], state: Tensor) -> Encoding:
        backend, features = self.decoder.backend, (yield from self._tower.encode(torch.from_numpy(pixels)))
        tokens = self._encoder(self._encoder.reduce(features)[None], state[None].to(backend.device))[0]
        return PromptEmbeddings(
            *map(backend.place, (self._backbone.embeddings[words], tokens[:-1], tokens[-1:]))
        )


def _merge(name: str, config: AdapterConfig, backbone: Backbone, adapter: Adapter) -> Checkpoint:
    """The decoder's first layers with the updates added, and with the action bins as its vocabulary."""
    base, llama = backbone.checkpoint, backbone.config
    ones = torch.ones(llama.hidden_size)
    tensors = {
        "model.embed_tokens.weight": adapter.embeddings(),
        "model.norm.weight": ones,
        "lm_head.weight": adapter.lm_head(),
    }
    for layer, projection, lora in adapter.updates():
        (norm, parts), prefix = PROJECTIONS[projection], f"layers.{layer}."
        merged = backbone.projection(layer, projection).addmm_(lora.b.T, lora.a, alpha=lora.gain)
        sizes = [len(base[f"{llama.prefix}{prefix}{part}.weight"]) for part in parts]
        weights = dict(zip(parts, torch.split(merged, sizes), strict=True)) | ({norm: ones} if norm else {})
        tensors |= {f"model.{prefix}{part}.weight": weight for part, weight in weights.items()}
    text_config = base.config["text_config"] | {"num_hidden_layers": config.layers, "eos_token_id": None}
    return InMemoryCheckpoint(name, text_config, tensors, tensors.__getitem__)
