"""OpenVLA as a policy: one picture and an instruction in, with no state."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, new
from torch import Tensor

from foretell.api.control import MAX_HORIZON, MAX_VALUES
from foretell.api.errors import InputError, ModelError, OptionError
from foretell.decoding.encoding import ItemEncoder
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint, InMemoryCheckpoint
from foretell.models.llama import Llama
from foretell.models.repository import Repository
from foretell.models.tokenizer import Tokenizer
from foretell.vla.openvla.checks import ADAPTER_CONFIG, check_not_oft, check_openvla
from foretell.vla.openvla.lora import Adapter
from foretell.vla.openvla.vision import ImageProcessor, VisionBackbone
from foretell.vla.policy import BATCH_PICTURES, BINS, ActionSpace, Encoding, PromptEmbeddings
from foretell.vla.profile import RobotProfile

_STATISTICS, _PROCESSOR = "dataset_statistics.json", "preprocessor_config.json"
_EMBEDDINGS, _LM_HEAD = "language_model.model.embed_tokens.weight", "language_model.lm_head.weight"
_PROMPT = "In: What action should the robot take to {}?\nOut:"
_SPACE = "\u2581"  # 29871 in Llama 2. In training it came between the colon and the first action token.
# An observation takes about 290 rows, and at 7B a row is 512 KiB in 16 bits: 14 robots at once in 2 GiB.
_KV_ROWS = 4096
# transformers saves only what differs from these.
_LLAMA_DEFAULTS: dict[str, Any] = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}
# 256 edges on [-1, 1] have 255 centres between them, so the top two bins share one.
_BIN_CENTERS = -1 + (2 * np.arange(BINS).clip(max=BINS - 2) + 1) / (BINS - 1)
_GRIPPER_THRESHOLD = 0.5


def load_openvla(name: str, backend: Backend) -> "OpenVLA":
    """From a folder or a hub name. The small files are checked before the weights are read."""
    own = base = Repository(name)
    adapter = None
    if ADAPTER_CONFIG in own.files and not fnmatch.filter(own.files, "model*.safetensors"):
        check_not_oft(own)
        adapter = Adapter(own)
        try:
            check_openvla(base := Repository(adapter.base))
        except ModelError as error:
            raise ModelError(f"base_model_name_or_path of the adapter {name}: {error}") from error
    else:
        check_openvla(own)
    spaces = _action_spaces(own if _STATISTICS in own.files else base)
    processor = (own if _PROCESSOR in own.files else base).json(_PROCESSOR)
    checkpoint = Checkpoint(base.name)
    tokenizer = checkpoint.tokenizer(split_special_tokens=True)
    merged = adapter.merge(checkpoint) if adapter else checkpoint
    return OpenVLA(merged, tokenizer, processor, spaces, backend)


class OpenVLA:
    cameras: tuple[str, ...] = ()
    state_size, horizon = 0, 1
    action_positions: Tensor | None = None

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        processor: dict[str, Any],
        spaces: Mapping[str, ActionSpace],
        backend: Backend,
    ) -> None:
        self.name, self._spaces, self._tokenizer = checkpoint.name, spaces, tokenizer
        self._bos, self._space = self._token_id("<s>"), self._token_id(_SPACE)
        # It stays on the CPU in the checkpoint's type, where only the rows that are looked up take memory.
        self._embeddings = checkpoint[_EMBEDDINGS]
        if tokenizer.get_vocab_size() > len(self._embeddings):
            raise ModelError(f"the tokenizer of {self.name} has more tokens than the model has embeddings")

        backbone = VisionBackbone(checkpoint, backend)
        self._encoder = ItemEncoder(backbone.encode_batch, BATCH_PICTURES[backend.device.type])
        self._processor = ImageProcessor(checkpoint, processor, backbone.image_sizes)
        self.decoder = _action_decoder(checkpoint, backend)

        # Actions may have up to half of what the picture leaves, so an instruction that fits always fits.
        room = self.decoder.config.max_positions - backbone.num_patches
        size = max(space.size for space in spaces.values())
        self.max_horizon = min(MAX_HORIZON, room // 2 // size)
        self._max_tokens = room - self.max_horizon * size
        if self.max_horizon < 1 or len(self._tokenize("")) > self._max_tokens:
            raise ModelError(f"the context of {self.name} is too short for a picture, a prompt and an action")

    def action_space(self, norm_key: str | None) -> ActionSpace:
        if norm_key is None and len(self._spaces) == 1:
            return next(iter(self._spaces.values()))
        if norm_key is None or norm_key not in self._spaces:
            fault = "is needed" if norm_key is None else f"{norm_key!r} is unknown"
            raise OptionError(f"norm_key {fault}: {self.name} has {', '.join(sorted(self._spaces))}")
        return self._spaces[norm_key]

    def preprocess(self, images: Sequence[Image], instruction: str, state: Sequence[float]) -> Encoding:
        tokens = self._tokenize(instruction)
        if len(tokens) > self._max_tokens:
            raise InputError(
                f"instruction makes a prompt of {len(tokens)} tokens, and at most {self._max_tokens} fit"
            )
        return self._encode(self._processor.pixel_values(images[0]), tokens)

    def dummy_input(self) -> Encoding:
        return self.preprocess([new("RGB", (1, 1))], "", ())

    def _encode(self, pixel_values: Sequence[Tensor], tokens: list[int]) -> Encoding:
        (visual,) = yield from self._encoder([pixel_values])
        text = self.decoder.backend.place(self._embeddings[torch.tensor(tokens)])
        return PromptEmbeddings(text[:1], visual, text[1:])

    def _tokenize(self, instruction: str) -> list[int]:
        text = self._tokenizer.encode(_PROMPT.format(instruction.lower()), add_special_tokens=False)
        return [self._bos, *text.ids, self._space]

    def _token_id(self, text: str) -> int:
        if (token := self._tokenizer.token_to_id(text)) is None:
            raise ModelError(f"the tokenizer of {self.name} has no token {text!r}, as Llama 2's has")
        return token


def _action_decoder(checkpoint: Checkpoint, backend: Backend) -> Llama:
    """The language model, with its vocabulary cut down to the action bins."""
    name, config = checkpoint.name, _LLAMA_DEFAULTS | (checkpoint.config.get("text_config") or {})
    rows, width = checkpoint[_EMBEDDINGS].shape
    layers = sum(key.endswith(".input_layernorm.weight") for key in checkpoint.names())
    if (layers, width) != (config["num_hidden_layers"], config["hidden_size"]):
        raise ModelError(f"text_config of {name} does not describe its {layers} layers of width {width}")
    end = rows - checkpoint.config.get("pad_to_multiple_of", 64)
    if not BINS <= end <= rows:
        raise ModelError(f"the vocabulary of {name} has no room for {BINS} action bins before its padding")

    def load(key: str) -> Tensor:
        # The bins are the last tokens before the padding, with the highest value first.
        tensor = checkpoint[key]
        return tensor[end - BINS : end].flip(0) if key in (_EMBEDDINGS, _LM_HEAD) else tensor

    names = [key for key in checkpoint.names() if key.startswith("language_model.")]
    config["max_position_embeddings"] = min(config["max_position_embeddings"], _KV_ROWS)
    config |= {"eos_token_id": None, "action_tokens_end": end}  # the weight cache's key includes it
    return Llama(InMemoryCheckpoint(name, config, names, load, checkpoint), backend, _KV_ROWS)


def _action_spaces(repository: Repository) -> dict[str, ActionSpace]:
    """By `norm_key`. A fine-tune's config.json still has the statistics of the model that it started from."""
    file = _STATISTICS if _STATISTICS in repository.files else "config.json"
    where, content = f"{file} of {repository.name}", repository.json(file)
    statistics = content if file == _STATISTICS else content.get("norm_stats")
    if not statistics or not isinstance(statistics, dict):
        raise ModelError(f"{where} has no action statistics; a fine-tune's are in {_STATISTICS}")
    spaces = {}
    for key, entry in statistics.items():
        try:
            spaces[key] = _action_space(entry["action"])
        except KeyError as error:
            raise ModelError(f"the statistics {key!r} in {where} lack {error}") from error
        except (TypeError, ValueError) as error:
            raise ModelError(f"the statistics {key!r} in {where} are unusable: {error}") from error
    return spaces


def _action_space(action: dict[str, Any]) -> ActionSpace:
    """The bins span a data set's 1st to 99th percentiles, except in the dimensions that are masked out."""
    low, high = (np.array(action[name], dtype=float) for name in ("q01", "q99"))
    mask = np.array(action.get("mask", np.ones(low.shape, bool)))
    if low.ndim != 1 or not 1 <= len(low) <= MAX_VALUES or not low.shape == high.shape == mask.shape:
        raise ValueError(f"q01, q99 and mask must be lists of one length, from 1 to {MAX_VALUES}")
    if not np.isin(mask, (0, 1)).all():
        raise ValueError("mask must hold only true and false")
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise ValueError("q01 and q99 must be finite")
    if (low > high).any():
        raise ValueError("q01 must not exceed q99")
    scaled = low[:, None] + np.outer(high - low, (_BIN_CENTERS + 1) / 2)
    grippers = tuple(np.flatnonzero(mask == 0).tolist())
    values = np.where(mask[:, None], scaled, _BIN_CENTERS)
    return ActionSpace(
        values, grippers, (_GRIPPER_THRESHOLD,) * len(grippers), RobotProfile.unknown(len(low))
    )
