"""One sequence on its way through the decode loop."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from foretell.api.errors import OptionError
from foretell.decoding.draft import Draft, Drafter
from foretell.decoding.rules import Exact, Rule
from foretell.decoding.sizing import Ledger
from foretell.kernels import Sampling
from foretell.models.target import State


class LogitRule(Protocol):
    def __call__(self, logits: Tensor, output: list[int], draft: Draft) -> None:
        """Change `logits` in place. Row 0 follows `output`, and row `i + 1`, `output + draft.path(i)`."""


@dataclass(eq=False, kw_only=True)
class Generation:
    state: State
    prompt: list[int]
    max_tokens: int
    end_tokens: Collection[int] = ()
    should_stop: Callable[[list[int]], bool] | None = None
    """Sees the output after each token, so that where it stops does not depend on the drafts."""
    on_output: Callable[[], None] | None = None
    """Called after each pass that added tokens."""
    vet: Callable[[Tensor], bool] | None = None
    """Sees the hidden state at the prompt's first token, and returns False if the rest was a wrong guess."""
    drafter: Drafter | None = None
    logit_rule: LogitRule | None = None
    sampling: Sampling = field(default_factory=Sampling)
    rule: Rule = field(default_factory=Exact)

    output: list[int] = field(default_factory=list, init=False)
    """With the end token, if one came."""
    logprobs: list[float] = field(default_factory=list, init=False)
    features: list[Tensor] = field(default_factory=list, init=False)
    """For each output token, the target's features where it predicted that token."""
    finished: bool = field(default=False, init=False)
    ledger: Ledger = field(default_factory=Ledger, init=False)

    def __post_init__(self) -> None:
        cache = self.state.cache
        if self.max_tokens < 1 or not cache.length < len(self.prompt):
            raise ValueError("a generation needs a token to start from and room for one more")
        if len(self.prompt) + self.max_tokens - 1 > cache.capacity:
            raise ValueError(f"the prompt and output do not fit a cache of {cache.capacity} rows")
        if self.rule.compares_chances and self.sampling.temperature == 0:
            raise OptionError("rejection sampling and group acceptance need a temperature above 0")

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output

    @property
    def ended(self) -> bool:
        """Whether the model itself ended the output."""
        return bool(self.output) and self.output[-1] in self.end_tokens

    def extend(self, tokens: list[int], logprobs: list[float]) -> int:
        """Append tokens until one finishes the output, and return how many were taken."""
        before = len(self.output)
        for token, logprob in zip(tokens, logprobs, strict=True):
            self.output.append(token)
            self.logprobs.append(logprob)
            stopped = self.should_stop is not None and self.should_stop(self.output)
            if self.ended or stopped or len(self.output) == self.max_tokens:
                self.finished = True
                break
        if self.on_output is not None:
            self.on_output()
        return len(self.output) - before
