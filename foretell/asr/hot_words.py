"""Hot words: contextual biasing of a beam search, for any model's tokens.

A hypothesis gets a share of a phrase's bonus with each token that it matches, so that the beam keeps it. If
the match breaks off, that partial bonus is taken back.
"""

from collections.abc import Iterable, Sequence

from foretell.api.options import HotWord

Match = tuple[int, ...]
"""A state of the graph: the longest suffix of a hypothesis that is a prefix of some phrase."""

_MAX_BONUS_LETTERS = 10  # without this cap, a long phrase's bonus could outweigh any speech
_MAX_PHRASE_TOKENS = 32  # every prefix of a phrase is stored, so only this many tokens are matched


def phrase_bonus(word: HotWord, letter_bonus: float) -> float:
    """A hot word's whole bonus in nats, given the model's tuned bonus for one letter."""
    return letter_bonus * word.weight * min(len(word.text.strip().encode()), _MAX_BONUS_LETTERS)


class ContextGraph:
    """A trie of phrases, each given as its tokens and its bonus. It is false if it has none."""

    def __init__(self, phrases: Iterable[tuple[Sequence[int], float]]) -> None:
        self._bonuses: dict[Match, float] = {}
        self._partial_bonuses: dict[Match, float] = {(): 0.0}
        self._children: dict[Match, set[int]] = {}
        for tokens, bonus in phrases:
            phrase = tuple(tokens[:_MAX_PHRASE_TOKENS])
            self._bonuses[phrase] = max(self._bonuses.get(phrase, 0.0), bonus)
            for length in range(len(phrase)):
                prefix, share = phrase[:length], bonus * length / len(phrase)
                self._partial_bonuses[prefix] = max(self._partial_bonuses.get(prefix, 0.0), share)
                self._children.setdefault(prefix, set()).add(phrase[length])

    def __bool__(self) -> bool:
        return bool(self._bonuses)

    def halved(self) -> "ContextGraph":
        return ContextGraph((phrase, bonus / 2) for phrase, bonus in self._bonuses.items())

    def partial_bonus(self, match: Match) -> float:
        """What an unfinished match has added to the score so far."""
        return self._partial_bonuses[match]

    def continuations(self, match: Match) -> set[int]:
        """The tokens that continue a phrase or start one."""
        return set().union(*(self._children.get(match[cut:], ()) for cut in range(len(match) + 1)))

    def completed(self, match: Match, token: int) -> tuple[Match, float]:
        """The phrase that `token` completes, if any, and its bonus."""
        suffixes = ((*match[cut:], token) for cut in range(len(match) + 1))
        phrases = ((suffix, self._bonuses[suffix]) for suffix in suffixes if suffix in self._bonuses)
        return max(phrases, key=lambda pair: pair[1], default=((), 0.0))

    def step(self, match: Match, token: int) -> tuple[Match, float]:
        """The match after `token`, and the change in the hypothesis's score."""
        suffixes = ((*match[cut:], token) for cut in range(len(match) + 1))
        after = next((suffix for suffix in suffixes if suffix in self._partial_bonuses), ())
        return after, self.completed(match, token)[1] + self.partial_bonus(after) - self.partial_bonus(match)
