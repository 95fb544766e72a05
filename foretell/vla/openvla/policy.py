"""OpenVLA as a policy: one picture and an instruction in, with no state."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any

import torch
from PIL.Image import Image, new
from torch import Tensor

from foretell.api.control import MAX_HORIZON
from foretell.api.errors import InputError, ModelError, OptionError
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint
from foretell.models.tokenizer import Tokenizer
from foretell.vla.actions import ActionSpace
from foretell.vla.openvla.decoder import EMBEDDINGS, action_decoder
from foretell.vla.openvla.pictures import Pictures
from foretell.vla.openvla.vision import Vision
from foretell.vla.policy import Encode, Prompt

_PROMPT = "In: What action should the robot take to {}?\nOut:"
_START = "<s>"
_SPACE = "\u2581"  # 29871 in Llama 2. In training it came between the colon and the first action token.


class OpenVLA:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        processor: dict[str, Any],
        spaces: Mapping[str, ActionSpace],
        backend: Backend,
    ) -> None:
        self.name, self._spaces, self._tokenizer = checkpoint.name, spaces, tokenizer
        self.cameras: tuple[str, ...] = ()
        self.state_size, self.horizon = 0, 1
        self.offsets: Tensor | None = None

        self._start, self._space = self._token(_START), self._token(_SPACE)
        # It stays on the CPU in the checkpoint's type, where only the rows that are looked up take memory.
        self._embeddings = checkpoint[EMBEDDINGS]
        if tokenizer.get_vocab_size() > len(self._embeddings):
            raise ModelError(f"the tokenizer of {self.name} has more tokens than the model has embeddings")

        self._vision = Vision(checkpoint, backend)
        self._pictures = Pictures(checkpoint, processor, self._vision.sizes)
        self.decoder = action_decoder(checkpoint, backend)

        # Actions may have up to half of what the picture leaves, so an instruction that fits always fits.
        room = self.decoder.config.max_positions - self._vision.rows
        size = max(space.size for space in spaces.values())
        self.most_horizon = min(MAX_HORIZON, room // 2 // size)
        self._most_tokens = room - self.most_horizon * size
        if self.most_horizon < 1 or len(self._spell("")) > self._most_tokens:
            raise ModelError(f"the context of {self.name} is too short for a picture, a prompt and an action")

    def blank(self) -> Encode:
        return self.prepare([new("RGB", (1, 1))], "", ())

    def action_space(self, norm_key: str | None) -> ActionSpace:
        if norm_key is None and len(self._spaces) == 1:
            return next(iter(self._spaces.values()))
        if norm_key is None or norm_key not in self._spaces:
            fault = "is needed" if norm_key is None else f"{norm_key!r} is unknown"
            raise OptionError(f"norm_key {fault}: {self.name} has {', '.join(sorted(self._spaces))}")
        return self._spaces[norm_key]

    def prepare(self, images: Sequence[Image], instruction: str, state: Sequence[float]) -> Encode:
        tokens = self._spell(instruction)
        if len(tokens) > self._most_tokens:
            raise InputError(
                f"instruction makes a prompt of {len(tokens)} tokens, and at most {self._most_tokens} fit"
            )
        pixels = self._pictures.pixels(images[0])

        def encode() -> Generator[None, None, Prompt]:
            visual = yield from self._vision.encode(pixels)
            text = self.decoder.backend.place(self._embeddings[torch.tensor(tokens)])
            return Prompt(text[:1], visual, text[1:])

        return encode

    def _spell(self, instruction: str) -> list[int]:
        text = self._tokenizer.encode(_PROMPT.format(instruction.lower()), add_special_tokens=False)
        return [self._start, *text.ids, self._space]

    def _token(self, text: str) -> int:
        token = self._tokenizer.token_to_id(text)
        if token is None:
            raise ModelError(f"the tokenizer of {self.name} has no token {text!r}, as Llama 2's has")
        return token
