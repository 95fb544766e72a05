"""An answer's text, as its tokens come."""

from collections.abc import Callable, Sequence

from foretell.decoding.generation import StopPolicy
from foretell.models.tokenizer import Tokenizer


class Writer(StopPolicy):
    """It never retracts: it holds back half characters, trailing space and what may start a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], say: Callable[[str], None] = print
    ) -> None:
        self._say = say
        self._decode, self._stops = tokenizer.decode_stream(), stops
        self._held = ""
        self._begun = False
        self.stopped = False

    def stop_at_token(self, output: list[int]) -> bool:
        return self.add(output[-1])

    def stop_after_pass(self, output: list[int]) -> bool:
        self._say(self.take())
        return False

    def add(self, token: int) -> bool:
        """Whether a stop string has come."""
        self._held += self._decode(token) or ""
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
