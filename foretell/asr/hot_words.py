"""Hot words as a bonus on a search's hypotheses, for any model's tokens.

A phrase earns its bonus step by step, so that the beam keeps it alive, and pays it all back if it breaks off.
"""

from collections.abc import Iterable, Sequence

from foretell.api.options import HotWord

State = tuple[int, ...]
"""The longest end of a hypothesis that is the start of a phrase."""

_MOST_LETTERS = 10  # a longer phrase earns no more, or it could outbid any speech
_MOST_TOKENS = 32  # of a phrase are followed: every start of one is stored


def bonus(word: HotWord, strength: float) -> float:
    """In nats. `strength` is what a letter is worth to this model."""
    return strength * word.weight * min(len(word.text.strip().encode()), _MOST_LETTERS)


class Boost:
    def __init__(self, phrases: Iterable[tuple[Sequence[int], float]]) -> None:
        """Each phrase is its tokens and its bonus."""
        self._rewards: dict[State, float] = {}
        self._advances: dict[State, float] = {(): 0.0}
        self._next: dict[State, set[int]] = {}
        for tokens, reward in phrases:
            phrase = tuple(tokens[:_MOST_TOKENS])
            self._rewards[phrase] = max(self._rewards.get(phrase, 0.0), reward)
            for length in range(len(phrase)):
                start = phrase[:length]
                self._advances[start] = max(self._advances.get(start, 0.0), reward * length / len(phrase))
                self._next.setdefault(start, set()).add(phrase[length])

    def __bool__(self) -> bool:
        return bool(self._rewards)

    def halved(self) -> "Boost":
        return Boost((phrase, reward / 2) for phrase, reward in self._rewards.items())

    def advance(self, state: State) -> float:
        """What the unfinished phrase has been lent."""
        return self._advances[state]

    def continuations(self, state: State) -> set[int]:
        """The tokens that go on with a phrase or start one. Any other only pays back the advance."""
        return set().union(*(self._next.get(state[cut:], ()) for cut in range(len(state) + 1)))

    def completed(self, state: State, token: int) -> tuple[State, float]:
        """The phrase that `token` ends, if any, and its bonus."""
        ends = ((*state[cut:], token) for cut in range(len(state) + 1))
        rewarded = ((end, self._rewards[end]) for end in ends if end in self._rewards)
        return max(rewarded, key=lambda pair: pair[1], default=((), 0.0))

    def step(self, state: State, token: int) -> tuple[State, float]:
        """The next state, and the change in the hypothesis's score."""
        ends = ((*state[cut:], token) for cut in range(len(state) + 1))
        after = next((end for end in ends if end in self._advances), ())
        return after, self.completed(state, token)[1] + self._advances[after] - self._advances[state]
