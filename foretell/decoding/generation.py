"""What the decode loop works on: a `Generation`, or a `Prefill` that only fills the KV cache."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from foretell.api.errors import OptionError
from foretell.decoding.budget import DraftBudget
from foretell.decoding.draft import Draft, Drafter
from foretell.decoding.rules import Exact, Rule
from foretell.decoding.sizing import MAX_NODES
from foretell.kernels import Sampling
from foretell.models.target import Output, State


class LogitRule(Protocol):
    def __call__(self, logits: Tensor, output: list[int], draft: Draft) -> None:
        """Change `logits` in place. Row 0 follows `output`, and row `i + 1`, `output + draft.path(i)`."""


class StopPolicy:
    """Ends a generation before its end token or `max_tokens`. Each method returns True to stop it."""

    def stop_at_prompt(self, hidden: Tensor) -> bool:
        """Sees the hidden state [width] of the prompt's first token, which may show the rest to be wrong."""
        return False

    def stop_at_token(self, output: list[int]) -> bool:
        """Sees the output after each token, so that where it stops does not depend on the drafts."""
        return False

    def stop_after_pass(self, output: list[int]) -> bool:
        """Sees the output after each pass that added to it, including the last."""
        return False


@dataclass(eq=False, kw_only=True)
class Generation:
    """One sequence that is being generated: its settings, and then its output so far."""

    state: State
    prompt: list[int]
    max_tokens: int
    end_tokens: Collection[int] = ()
    sampling: Sampling = field(default_factory=Sampling)
    drafter: Drafter | None = None
    draft_budget: DraftBudget = field(default_factory=DraftBudget)
    logit_rule: LogitRule | None = None
    forced_ending: Callable[[list[int]], list[int]] | None = None
    """Given the output, the rest of it if the logit rule allows only one. Those tokens need no pass."""
    rule: Rule = field(default_factory=Exact)
    stop_policy: StopPolicy = field(default_factory=StopPolicy)
    num_top_logprobs: int = 0

    output: list[int] = field(default_factory=list, init=False)
    """It includes the end token, if one came."""
    logprobs: list[float] = field(default_factory=list, init=False)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list, init=False)
    """For each output token, the `num_top_logprobs` likeliest tokens that were allowed at its place."""
    features: list[Tensor] = field(default_factory=list, init=False)
    """For each output token, the target's features where it predicted that token."""
    finished: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        cache = self.state.cache
        if self.max_tokens < 1 or not cache.length < len(self.prompt):
            raise ValueError("a generation needs a token to start from and room for one more")
        if len(self.prompt) + self.max_tokens - 1 > cache.limit:
            raise ValueError(f"the prompt and output do not fit a cache of {cache.limit} rows")
        if self.rule.needs_temperature and self.sampling.temperature == 0:
            raise OptionError("rejection sampling and group acceptance need a temperature above 0")

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output

    @property
    def num_uncached(self) -> int:
        """Tokens that have no KV rows yet. Once the prompt is prefilled, that is the newest one alone."""
        return len(self.prompt) + len(self.output) - self.state.cache.length

    @property
    def rows_needed(self) -> int:
        """KV rows for the next pass. Any draft fits, so that a full pool cannot change what a seed gives."""
        return len(self.prompt) + len(self.output) + (self.rule.draft_size or MAX_NODES)

    @property
    def ended(self) -> bool:
        """Whether the model itself ended the output."""
        return bool(self.output) and self.output[-1] in self.end_tokens

    def record_top_logprobs(self, logits: Tensor) -> None:
        """`logits` [tokens, vocabulary] are those of the tokens that `extend` gets next."""
        values, tokens = logits.float().log_softmax(-1).topk(min(self.num_top_logprobs, logits.shape[1]))
        self.top_logprobs[len(self.output) :] = [
            [(token, value) for token, value in zip(*row, strict=True) if value > -math.inf]
            for row in zip(tokens.tolist(), values.tolist(), strict=True)
        ]

    def extend(self, tokens: list[int], logprobs: list[float]) -> int:
        """Append one pass's tokens until one finishes the output, and return how many were appended."""
        before = len(self.output)
        for token, logprob in zip(tokens, logprobs, strict=True):
            self.output.append(token)
            self.logprobs.append(logprob)
            stopped = self.stop_policy.stop_at_token(self.output)
            if stopped or self.ended or len(self.output) == self.max_tokens:
                self.finished = True
                break
        del self.top_logprobs[len(self.output) :]
        self.finished |= self.stop_policy.stop_after_pass(self.output)
        return len(self.output) - before

    def append_forced_ending(self) -> None:
        """The ending's tokens get no KV rows and no features."""
        if not self.finished and self.forced_ending and (tokens := self.forced_ending(self.output)):
            if self.num_top_logprobs:
                self.top_logprobs[len(self.output) :] = [[(token, 0.0)] for token in tokens]
            self.extend(tokens, [0.0] * len(tokens))


@dataclass(eq=False)
class Prefill:
    """Tokens to put in the KV cache, in the passes that generations share, with nothing drafted or sampled.

    A generation prefills its own prompt. This is for a drafter that needs the prompt's features before its
    first draft, and for a long prompt whose cost should not count as decoding.
    """

    state: State
    tokens: list[int]
    num_queries: int = 0
    """How many of the last tokens' attention queries to keep."""

    features: list[Tensor] = field(default_factory=list, init=False)
    """[tokens, ...] for each chunk."""
    queries: list[Tensor] = field(default_factory=list, init=False)
    """[tokens, heads, head size] for each chunk that holds some of the last `num_queries` tokens."""

    def __post_init__(self) -> None:
        self._recorded = self.state.cache.length

    @property
    def rows_needed(self) -> int:
        return len(self.tokens)

    @property
    def num_uncached(self) -> int:
        return len(self.tokens) - self.state.cache.length

    @property
    def finished(self) -> bool:
        return self.num_uncached <= 0

    def record(self, chunk: Output) -> None:
        """Keep what is wanted of the output for the tokens that have just been cached, unless again."""
        if (new := self.state.cache.length - self._recorded) <= 0:  # It was preempted, and is catching up.
            return
        chunk, self._recorded = chunk.select(slice(-new, None)), self.state.cache.length
        if chunk.features is not None:
            self.features.append(chunk.features)
        if chunk.queries is not None and (wanted := self.num_queries - self.num_uncached) > 0:
            self.queries.append(chunk.queries[-wanted:].clone())


Request = Generation | Prefill
