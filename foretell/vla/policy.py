"""What differs between kinds of policy. Their decoder is the shared one, and its tokens are action bins."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol

from PIL.Image import Image
from torch import Tensor

from foretell.models.llama import Llama
from foretell.vla.actions import ActionSpace


class Prompt(NamedTuple):
    """The decoder's input, in three runs of [rows, width]. The last row predicts the first action token."""

    before: Tensor
    visual: Tensor
    after: Tensor


Encode = Callable[[], Generator[None, None, Prompt]]
"""The part of an observation's work that runs on the model's thread. It pauses now and then."""


class Policy(Protocol):
    name: str
    decoder: Llama
    """Its vocabulary is the 256 bins, from the lowest value."""
    cameras: tuple[str, ...]
    """Empty if it takes one picture, of any name."""
    state_size: int
    """0 if it reads no state."""
    horizon: int
    """Actions in a chunk, unless the options say otherwise."""
    most_horizon: int
    offsets: Tensor | None
    """[action tokens, width]: what is added to the embedding of each action token in turn."""

    def blank(self) -> Encode:
        """Of any observation that it would take, to warm it up."""

    def action_space(self, norm_key: str | None) -> ActionSpace:
        """Raises an `OptionError` that names `norm_key`, if it is unknown or needed."""

    def prepare(self, images: Sequence[Image], instruction: str, state: Sequence[float]) -> Encode:
        """Any thread may call this. The images are in the order of `cameras`, and the sizes are checked.

        Raises an `InputError` that names the field.
        """
