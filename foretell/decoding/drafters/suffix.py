"""Drafting from what followed the same tokens earlier in the prompt or the output.

The index is SAM-Decoding's dynamic suffix automaton. That paper copies one chain from the
longest match, and has a second automaton over a corpus. Here there is no corpus, and every continuation of
the longest few matches joins a tree, weighted by how often it occurred.
"""

from collections.abc import Sequence

from foretell.decoding.draft import Draft, Drafter, grow_tree

_MATCHES = 3
_COUNTED = 32
"""The suffixes whose counts a token updates. Without a bound, one repeated token takes quadratic time."""
_NOVELTY, _FADE = 6.0, 1.7
"""After a match of length n, something new weighs as much as `_NOVELTY / n ** _FADE` known continuations."""


class SuffixAutomaton:
    """A state stands for the substrings that end at the same places. State 0 is the empty string."""

    def __init__(self) -> None:
        self.edges: list[dict[int, int]] = [{}]
        self.links = [-1]
        """The state of the longest suffix that ends at more places."""
        self.lengths = [0]
        """Of the state's longest substring."""
        self.counts = [0]
        self.last = 0
        """The state of the whole sequence."""

    def append(self, token: int) -> None:
        edges, links, lengths = self.edges, self.links, self.lengths
        state, self.last = self.last, self._add({}, 0, lengths[self.last] + 1, 0)
        while state >= 0 and token not in edges[state]:
            edges[state][token] = self.last
            state = links[state]
        if state >= 0:
            known = links[self.last] = edges[state][token]
            if lengths[known] > lengths[state] + 1:  # only its shorter substrings end here too, so split it
                short = self._add(dict(edges[known]), links[known], lengths[state] + 1, self.counts[known])
                links[known] = links[self.last] = short
                while state >= 0 and edges[state][token] == known:
                    edges[state][token] = short
                    state = links[state]
        state = self.last
        for _ in range(_COUNTED):
            self.counts[state] += 1
            if (state := links[state]) <= 0:
                break

    def _add(self, edges: dict[int, int], link: int, length: int, count: int) -> int:
        self.edges.append(edges)
        self.links.append(link)
        self.lengths.append(length)
        self.counts.append(count)
        return len(self.edges) - 1


class SuffixDrafter(Drafter):
    def __init__(self) -> None:
        self._index = SuffixAutomaton()

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        index = self._index
        for token in tokens[index.lengths[index.last] :]:
            index.append(token)
        return grow_tree((index.last, len(tokens)), self._continuations, limit)

    def _continuations(self, match: tuple[int, int]) -> list[tuple[int, float, tuple[int, int]]]:
        """Each shorter match shares out the probability that the longer ones left for something new."""
        index, (state, length) = self._index, match
        found: dict[int, tuple[int, float, tuple[int, int]]] = {}
        left, matches = 1.0, 0
        while state > 0 and matches < _MATCHES:
            if fresh := [(token, to) for token, to in index.edges[state].items() if token not in found]:
                novelty = _NOVELTY / length**_FADE
                share = left / (sum(index.counts[to] for _, to in fresh) + novelty)
                for token, to in fresh:
                    found[token] = (token, share * index.counts[to], (to, length + 1))
                left, matches = share * novelty, matches + 1
            state = index.links[state]
            length = index.lengths[state]
        return list(found.values())
