"""What the decode loop needs from a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from foretell.kernels import Backend, TreeBatch
from foretell.models.cache import KVCache, KVPool


class State(Protocol):
    """A model's state for one stream: its KV cache, and any other conditioning, such as encoded audio."""

    @property
    def cache(self) -> KVCache: ...


class Output(NamedTuple):
    hidden: Tensor
    """[nodes, hidden_size]: what `Target.logits` takes."""
    features: Tensor | None = None
    """[nodes, ...]: intermediate states. The loop keeps those of the accepted tokens."""
    queries: Tensor | None = None
    """[nodes, heads, head_dim]: the last layer's attention queries."""

    def select(self, nodes: slice | Tensor) -> "Output":
        return Output._make(None if tensor is None else tensor[nodes] for tensor in self)


S_contra = TypeVar("S_contra", bound=State, contravariant=True)


class Target(Protocol[S_contra]):
    backend: Backend
    pool: KVPool

    def forward(self, states: Sequence[S_contra], tokens: Tensor, batch: TreeBatch) -> Output:
        """One pass over every stream's tree. It writes the nodes' KV rows and commits none of them."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[nodes, vocab_size], in a tensor that the caller may change."""
