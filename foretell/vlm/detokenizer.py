"""Turns an answer's tokens into `Delta`s while they are generated, and decides where the text ends."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from foretell.api.vision import Delta, Logprob, TokenLogprobs
from foretell.decoding import repetition
from foretell.decoding.generation import StopPolicy
from foretell.models.tokenizer import Tokenizer


class Scores(NamedTuple):
    """A generation's growing lists of the same names, and its vocabulary."""

    logprobs: Sequence[float]
    top_logprobs: Sequence[Sequence[tuple[int, float]]]
    token_bytes: Callable[[list[int]], bytes]


class Detokenizer(StopPolicy):
    """Streams the output's text, and stops at a stop string or a loop.

    It never retracts, so it holds back half characters, trailing space and what may start a stop string.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        on_delta: Callable[[Delta], None],
        prefix: str | None = None,
        stop_loops: bool = False,
    ) -> None:
        """With a `prefix`, only that is dropped, and not all the space at either end."""
        self._decode = tokenizer.decode_stream()
        self._stops, self._on_delta, self._prefix, self._stop_loops = stops, on_delta, prefix, stop_loops
        self._held = self._history = ""
        self._sent = 0  # characters
        self._offsets: list[int] = []
        """Where each token starts in the text."""
        self.scores: Scores | None = None
        """Set it to have log-probabilities in the deltas."""
        self._logprobs: list[TokenLogprobs] = []
        self._begun = self.stopped = self.looped = False

    def stop_at_token(self, output: list[int]) -> bool:
        if self.scores is not None:
            self._logprobs.append(self._last_logprobs(output, self.scores))
        self._offsets.append(self._sent + len(self._held))
        self._held += (text := self._decode(output[-1]) or "")
        if not self._begun:
            had_text, self._held = bool(self._held), self._trim(self._held)
            self._begun = bool(self._held) if self._prefix is None else had_text
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self._held, self.stopped = self._held[: min(found)], True
        elif self._stop_loops:
            self._history = repetition.extended(self._history, text)
            self.looped = bool(repetition.loop_in(self._history, repetition.text_limit))
        return self.stopped or self.looped

    def stop_after_pass(self, output: list[int]) -> bool:
        self.flush()
        return False

    def flush(self, final: bool = False) -> None:
        """Send the text that can no longer change."""
        held = self._held
        starts = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        settled = held[: None if final else next(starts, None)]
        settled = settled.rstrip() if self._prefix is None else settled
        first = bisect_left(self._offsets, self._sent)
        self._held, self._sent = held[len(settled) :], self._sent + len(settled)
        logprobs = self._logprobs[first : bisect_left(self._offsets, self._sent)]
        self._on_delta(Delta(text=settled, logprobs=tuple(logprobs)))

    def _last_logprobs(self, output: list[int], scores: Scores) -> TokenLogprobs:
        """Those of the newest token. The first loses its leading space, as the text does."""
        place = len(output) - 1

        def logprob(token: int, value: float) -> Logprob:
            text = scores.token_bytes([token]).decode(errors="surrogateescape")
            utf8 = (text if place else self._trim(text)).encode(errors="surrogateescape")
            return Logprob(token=utf8.decode(errors="replace"), logprob=value, utf8=utf8)

        top = scores.top_logprobs[place] if scores.top_logprobs else []
        chosen = logprob(output[place], scores.logprobs[place])
        return TokenLogprobs(**vars(chosen), top=tuple(logprob(*each) for each in top))

    def _trim(self, text: str) -> str:
        return text.lstrip() if self._prefix is None else text.removeprefix(self._prefix)
