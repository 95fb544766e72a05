"""The drafter that Jacobi iteration has to beat: it guesses that the robot goes on as it is."""

from collections.abc import Sequence

from foretell.decoding.draft import Draft, Drafter


class RepeatDrafter(Drafter):
    def __init__(self, action: Sequence[int], first: int) -> None:
        """`action` is the one before the chunk, whose first token is at position `first`."""
        self._action, self._first = list(action), first

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        last = [*self._action, *tokens[self._first :]][-len(self._action) :]
        return Draft.chain([last[node % len(last)] for node in range(limit)], [0.5] * limit)
