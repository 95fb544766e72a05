"""A voice's file, as a checkpoint and its layout."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from math import ceil
from pathlib import Path

from foretell.api.errors import InputError, ModelError
from foretell.models.checkpoint import Checkpoint
from foretell.models.small_llama import Blocks
from foretell.models.weights import Weights
from foretell.tts.layout import Layout, Said
from foretell.tts.voice.shape import KIND, Shape, words_of

_CONTEXT = 2048
_TEMPERATURE = 0.5  # it slurs more at higher ones
_NAMED = 5  # words or forms in an error


@dataclass(kw_only=True)
class VoiceLayout(Layout):
    shape: Shape

    def phrases(self, sentence: str) -> list[str]:
        """It was trained on short phrases with no punctuation."""
        shape, phrases = self.shape, []
        if unknown := [*dict.fromkeys(word for word in words_of(sentence) if word not in shape.numbers)]:
            raise InputError(
                f"this demonstration voice cannot say {', '.join(map(repr, unknown[:_NAMED]))}"
                f"{' and more' * (len(unknown) > _NAMED)}. It reads status reports, such as 'The battery "
                f"is at 47%', and knows only these words: {' '.join(shape.words)}"
            )
        for words in map(words_of, re.split(r"[.,!?;:]", sentence)):
            if words and not shape.fits(words):
                close = get_close_matches(" ".join(words), shape.forms, _NAMED, 0)
                raise InputError(
                    f"this demonstration voice would garble {' '.join(words)!r}. It says only reports of "
                    f"certain forms, such as: {'; '.join(close)}"
                )
            parts = ceil(len(words) / shape.most_words)
            phrases += [
                " ".join(words[n * len(words) // parts : (n + 1) * len(words) // parts]) for n in range(parts)
            ]
        return phrases

    def prompt(self, phrase: str, before: Said | None) -> list[int]:
        return self.shape.spell(phrase.split())


def read_voice(name: str, path: Path) -> tuple[Checkpoint, Layout]:
    weights = Weights.load(path, KIND)
    tensors = dict(weights.tensors)
    try:
        shape, embeddings, head = Shape(**weights.settings), tensors.pop("embeddings"), tensors.pop("head")
        blocks = Blocks(shape.width, shape.inner, shape.layers).requires_grad_(False)
        blocks.load_state_dict(tensors)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"{name} does not hold a whole voice: {error}") from error
    layout = VoiceLayout(
        first_code=1,
        size=shape.size,
        slots=shape.slots,
        stop=0,
        codec=shape.codec,
        temperature=_TEMPERATURE,
        top_k=50,
        shape=shape,
    )
    return blocks.as_checkpoint(name, embeddings, head, _CONTEXT), layout
