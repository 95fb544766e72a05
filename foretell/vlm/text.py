"""An answer's text, as its tokens come."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Writer:
    """It never retracts: it holds back half characters, trailing space and what may start a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._stream = DecodeStream(skip_special_tokens=True)
        self._held = ""
        self._begun = False
        self.stopped = False

    def add(self, token: int) -> bool:
        """Whether a stop string has come."""
        self._held += self._stream.step(self._tokenizer, token) or ""
        if not self._begun:
            self._held = self._held.lstrip()
            self._begun = bool(self._held)
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self._held, self.stopped = self._held[: min(found)], True
        return self.stopped

    def take(self, last: bool = False) -> str:
        """The text that has been settled since the last call."""
        held = self._held
        doubtful = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        settled = held[: None if last else next(doubtful, None)].rstrip()
        self._held = held[len(settled) :]
        return settled
