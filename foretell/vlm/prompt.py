"""A conversation as the decoder's input."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby

from torch import Tensor

from foretell.models.tokenizer import Tokenizer
from foretell.vlm.family import Piece, Slot, Special


@dataclass(frozen=True, eq=False)
class Prompt:
    tokens: list[int]
    embeddings: dict[int, Tensor]
    """Each tile's, by first position."""
    keys: list[Hashable]
    """What each position holds. Prompts that start with the same keys start with the same KV rows."""
    breaks: list[int]
    """The position after each special token, which is where pictures and messages end."""

    @classmethod
    def assemble(cls, pieces: Sequence[Piece], tokenizer: Tokenizer, placeholder: Special) -> "Prompt":
        """The tokenizer must be set to treat the names of special tokens as text."""
        prompt = cls([], {}, [], [0])
        for kind, run in groupby(pieces, type):
            # Neighbouring strings are tokenised as one, as a rendered template would be.
            for piece in ["".join(map(str, run))] if issubclass(kind, str) else run:
                if isinstance(piece, Slot):
                    rows = prompt.embeddings[len(prompt.tokens)] = piece.sight.embeddings[piece.tile]
                    prompt.tokens.extend([placeholder.token(tokenizer)] * len(rows))
                    prompt.keys.extend([(piece.sight.key, piece.tile)] * len(rows))
                    continue
                if isinstance(piece, Special):
                    tokens = [piece.token(tokenizer)]
                    prompt.breaks.append(len(prompt.tokens) + 1)
                else:
                    tokens = tokenizer.encode(piece, add_special_tokens=False).ids
                prompt.tokens.extend(tokens)
                prompt.keys.extend(tokens)
        return prompt
