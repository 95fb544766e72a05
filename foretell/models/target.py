"""What the decode loop needs from a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from foretell.kernels import Backend, TreeBatch
from foretell.models.cache import KVCache, KVPool


class State(Protocol):
    """One stream's side of a model: its KV cache, and whatever else conditions it, such as encoded audio."""

    @property
    def cache(self) -> KVCache: ...


class Output(NamedTuple):
    hidden: Tensor
    """[nodes, width]: what `Target.logits` takes."""
    features: Tensor | None = None
    """[nodes, ...]: inner states that a modality wants kept for the tokens that are accepted."""


S_contra = TypeVar("S_contra", bound=State, contravariant=True)


class Target(Protocol[S_contra]):
    backend: Backend
    pool: KVPool

    def verify(self, states: Sequence[S_contra], tokens: Tensor, batch: TreeBatch) -> Output:
        """One pass over every stream's tree. It writes the nodes' KV rows and commits none of them."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[nodes, vocabulary], in a tensor that the caller may change."""
