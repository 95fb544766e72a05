"""VLA-0-Smol as a policy: its prompt, its pictures and its bins."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL.Image import Image, Resampling, new
from torch import Tensor
from torch.nn import functional

from foretell.api.control import MAX_HORIZON, ControlOptions
from foretell.api.errors import InputError, ModelError, OptionError
from foretell.decoding.encoding import ItemEncoder
from foretell.kernels import Backend
from foretell.models.checkpoint import InMemoryCheckpoint
from foretell.models.llama import Llama
from foretell.models.repository import Repository
from foretell.vla.policy import BATCH_PICTURES, ActionSpace, Encoding, PromptEmbeddings
from foretell.vla.profile import Feedback, RobotProfile, measured_position
from foretell.vla.vla0.checkpoint import EMBEDDINGS, LM_HEAD, FineTuned, Settings
from foretell.vla.vla0.numerals import SPACE, VOCABULARY, Numerals
from foretell.vlm.family import ImageEmbeddings, Prompt, SpecialToken, TiledImage, Turn
from foretell.vlm.idefics3 import Idefics3
from foretell.vlm.merging import TileInput

_EDGE = 1 + 1e-6  # The bins reach this far from 0, so that -1 and 1 fall inside them.
_MIN_RANGE = 1e-8  # what LeRobot divides by if a value never changed
_MAX_INSTRUCTION_TOKENS = 256
_KV_ROWS = 8192


@dataclass(frozen=True, eq=False)
class _RelativeSpace(ActionSpace):
    """Its bins count from the state's place in the state's range, carried over to the action's range."""

    origins: Sequence[Feedback | None] = ()

    def origin(self, state: Sequence[float] | np.ndarray) -> np.ndarray:
        return measured_position(self.origins, np.asarray(state, dtype=float))


class VLA0:
    action_positions: Tensor | None = None

    def __init__(self, repository: Repository, backend: Backend) -> None:
        self.name, self._settings = name, settings = repository.name, Settings.read(repository)
        self.cameras, self.state_size = tuple(settings.cameras), len(settings.state.low)
        self.horizon = self.max_horizon = min(settings.horizon, MAX_HORIZON)
        self._space = _action_space(settings)
        self._space.profile.warn_if_unmeasured(name, self._space.grippers)
        self.numerals = Numerals(settings.bins, settings.horizon * self._space.size)

        checkpoint = FineTuned(name, settings.base)
        try:
            self._family = Idefics3(checkpoint, backend)
        except KeyError as error:
            raise ModelError(f"{name} must be built on a SmolVLM; {settings.base} lacks {error}") from error
        self._encoder = ItemEncoder(self._family.encode_batch, BATCH_PICTURES[backend.device.type])
        self._tokenizer = checkpoint.tokenizer(split_special_tokens=True)
        # They stay on the CPU in the checkpoint's type, where only the rows that are looked up take memory.
        self._embeddings = checkpoint[EMBEDDINGS]
        self._alphabet = self._tokenize("0123456789 ")
        if len(self._alphabet) != VOCABULARY - 1 or len(self._tokenize(" 100 255")) != len(" 100 255"):
            raise ModelError(f"the tokenizer of {settings.base} must have one token for each digit")
        self._alphabet.append(SpecialToken("<end_of_utterance>").id(self._tokenizer))
        self.decoder = self._numeral_decoder(checkpoint, backend)

    def action_space(self, norm_key: str | None) -> ActionSpace:
        if norm_key is not None:
            raise OptionError(f"norm_key {norm_key!r} is unknown: {self.name} has one set of statistics")
        return self._space

    def check(self, options: ControlOptions) -> None:
        """Refuse the options that need one token for each value, or one run of visual tokens."""
        given = {
            "draft 'jacobi'": options.draft == "jacobi",
            "early_exit": options.early_exit,
            "tolerance": any(options.tolerance),
            "keep_visual": options.keep_visual < 1,
        }
        for option in filter(given.get, given):
            raise OptionError(f"{option} does not apply to a VLA-0 policy, which writes its actions as text")

    def preprocess(self, images: Sequence[Image], instruction: str, state: Sequence[float]) -> Encoding:
        if (count := len(self._tokenize(instruction))) > _MAX_INSTRUCTION_TOKENS:
            raise InputError(f"instruction has {count} tokens, and at most {_MAX_INSTRUCTION_TOKENS} fit")
        sizes = self._settings.cameras.values()
        pictures = [self._crop(image, size) for image, size in zip(images, sizes, strict=True)]
        return self._encode(pictures, self._question(instruction, state))

    def dummy_input(self) -> Encoding:
        images = [new("RGB", (1, 1))] * len(self.cameras)
        return self.preprocess(images, "wait", self._settings.state.mean.tolist())

    def _tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _question(self, instruction: str, state: Sequence[float]) -> str:
        """The state is binned in fp32, as in training. A value below the data's range is -1, as there."""
        settings, task = self._settings, instruction.lower().strip().replace("_", " ")
        if not settings.use_state:
            return f"Task: {task}, Actions: "
        values, low, high = torch.tensor(np.array([state, settings.state.low, settings.state.high])).float()
        normalized = 2 * (values - low) / torch.where(high > low, high - low, _MIN_RANGE) - 1
        bins = torch.bucketize(normalized, torch.linspace(-_EDGE, _EDGE, settings.bins + 1)[:-1]) - 1
        return f"Task: {task}, State: {' '.join(map(str, bins.tolist()))}, Actions: "

    def _crop(self, image: Image, size: tuple[int, int]) -> np.ndarray:
        """The crop is in pixels of the training pictures, so a picture is first brought to their size."""
        width, height = self._settings.crop or size
        left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
        return np.array(image.resize(size, Resampling.BICUBIC).crop((left, top, left + width, top + height)))

    def _encode(self, pictures: Sequence[np.ndarray], question: str) -> Encoding:
        family = self._family
        tiled = [_tile(picture, family.tile_size) for picture in pictures]
        rows = iter((yield from self._encoder([TileInput(tile) for image in tiled for tile in image.tiles])))
        images = [
            ImageEmbeddings(range(len(image.tiles)), [next(rows) for _ in image.tiles], image.columns)
            for image in tiled
        ]
        prompt = Prompt.tokenize([Turn("user", [*images, question])], family, self._tokenizer)
        # The grammar starts with a space.
        inputs = self.decoder.backend.place(self._embeddings[[*prompt.tokens, self._alphabet[SPACE]]])
        for position, embeddings in prompt.embeddings.items():
            inputs[position : position + len(embeddings)] = embeddings
        first, end = min(prompt.embeddings), max(prompt.embeddings) + family.tokens_per_tile
        return PromptEmbeddings(inputs[:first], inputs[first:end], inputs[end:])

    def _numeral_decoder(self, checkpoint: FineTuned, backend: Backend) -> Llama:
        """The decoder with the grammar's tokens as its vocabulary. Further embeddings calibrate int8."""
        question = self._question("pick up the block and put it in the bowl", self._space.profile.state_high)
        numbers = np.random.default_rng(0).integers(self._settings.bins, size=32)
        turns = [Turn("user", [question]), Turn("assistant", [" ".join(map(str, numbers))])]
        sample = Prompt.tokenize(turns, self._family, self._tokenizer).tokens
        tensors = {
            EMBEDDINGS: self._embeddings[self._alphabet + sample],
            LM_HEAD: checkpoint[LM_HEAD][self._alphabet],
        }
        narrowed = InMemoryCheckpoint(
            self.name,
            checkpoint.config | {"tokens": self._alphabet + sample},  # The weight cache goes by this.
            checkpoint.names(),
            lambda key: tensors[key] if key in tensors else checkpoint[key],
            checkpoint,
        )
        return Llama(narrowed, backend, _KV_ROWS, calibration=range(VOCABULARY, VOCABULARY + len(sample)))


def _tile(picture: np.ndarray, size: int) -> TiledImage:
    """Stretch it to whole tiles. If there are several, the whole picture follows them.

    Training resizes floats with transformers' fast processor, which is bicubic and neither rounds nor clips.
    """

    def resize(pixels: Tensor, height: int, width: int) -> Tensor:
        return functional.interpolate(pixels, (height, width), mode="bicubic", antialias=True)

    height, width = picture.shape[:2]
    along = math.ceil(max(height, width) / size)
    other = int(along * size / (width / height) if width >= height else along * size * (width / height))
    across = math.ceil(other / size)
    rows, columns = (across, along) if width >= height else (along, across)
    grid = resize(torch.from_numpy(picture).permute(2, 0, 1)[None].float(), rows * size, columns * size)
    tiles = [tile for row in torch.split(grid, size, 2) for tile in torch.split(row, size, 3)]
    if len(tiles) > 1:
        tiles.append(resize(grid, size, size))
    arrays = [tile[0].permute(1, 2, 0).contiguous().numpy() for tile in tiles]
    return TiledImage(arrays, columns if len(tiles) > 1 else 0)


def _action_space(settings: Settings) -> ActionSpace:
    state, action = settings.state, settings.action
    edges = np.linspace(-_EDGE, _EDGE, settings.bins + 1)
    offsets = np.outer(action.high - action.low, edges[:-1] + edges[1:]) / 4  # the bins' centres
    if settings.relative:
        scales = (action.high - action.low) / np.maximum(state.high - state.low, _MIN_RANGE)
        lines = zip(scales.tolist(), (action.low - scales * state.low).tolist(), strict=True)
        origins = [Feedback(d, *line) for d, line in enumerate(lines)]
        profile = RobotProfile.from_statistics(state, action, origins)
        return _RelativeSpace(offsets, (), (), profile, origins=origins)
    middle, grippers = (action.low + action.high) / 2, action.switches
    profile = RobotProfile.from_statistics(state, action, [None] * len(middle))
    return ActionSpace(offsets + middle[:, None], grippers, tuple(middle[list(grippers)].tolist()), profile)
