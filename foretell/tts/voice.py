"""Voices from `foretell train voice`: small Llama models over Mimi's codes, with a fixed list of words."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from math import ceil
from pathlib import Path

from foretell.api.errors import InputError, ModelError
from foretell.models.checkpoint import Checkpoint
from foretell.models.small_llama import Blocks
from foretell.models.weights import SHIPPED_FOLDER, Weights
from foretell.tts.codecs import MIMI
from foretell.tts.model import STOP, Layout, Reference

KIND = "voice"
SHIPPED = {"reports": SHIPPED_FOLDER / "voice-reports.safetensors"}

_CONTEXT = 2048
_TEMPERATURE = 0.5  # it slurs more at higher ones
_MAX_LISTED = 5  # words or forms in an error message


@dataclass(frozen=True)
class VoiceConfig:
    """The settings in a voice's file. Its tokens are `STOP`, the codes, `start_token` and the words."""

    words: Sequence[str]
    most_words: int  # in a phrase
    codec: str = MIMI
    size: int = 2048  # of a codebook
    slots: int = 4  # codebooks
    width: int = 256
    inner: int = 512  # the MLP's width
    layers: int = 6
    forms: Sequence[str] = ()
    """Templates of the phrases that it says well, with `<number>` and keys of `choices`. Empty allows any."""
    choices: Mapping[str, str] = field(default_factory=dict)

    @property
    def start_token(self) -> int:
        """It ends the text and starts the speech."""
        return 1 + self.slots * self.size

    def tokenize(self, words: Sequence[str]) -> list[int]:
        return [*(self.start_token + 1 + self.words.index(word) for word in words), self.start_token]

    @cached_property
    def grammar(self) -> re.Pattern[str]:
        """Matches a phrase of any form, with a space after each word. Words in no template are numerals."""
        numerals = set(self.words) - set(split_words(" ".join([*self.forms, *self.choices.values()])))
        fields = {f"<{name}>": f"(?:{'|'.join(words.split())}) " for name, words in self.choices.items()}
        fields["<number>"] = f"(?:(?:{'|'.join(sorted(numerals))}) (?:and )?)+"
        forms = ("".join(fields.get(part, f"{part} ") for part in form.split()) for form in self.forms)
        return re.compile("|".join(forms) or ".*")


@dataclass(kw_only=True)
class VoiceLayout(Layout):
    config: VoiceConfig

    def split_phrases(self, sentence: str) -> list[str]:
        """A voice is trained on short phrases with no punctuation."""
        config, phrases = self.config, []
        if unknown := [*dict.fromkeys(word for word in split_words(sentence) if word not in config.words)]:
            raise InputError(
                f"this demonstration voice cannot say {', '.join(map(repr, unknown[:_MAX_LISTED]))}"
                f"{' and more' * (len(unknown) > _MAX_LISTED)}. It reads status reports, such as 'The "
                f"battery is at 47%', and knows only these words: {' '.join(config.words)}"
            )
        for words in filter(None, map(split_words, re.split(r"[.,!?;:]", sentence))):
            if not config.grammar.fullmatch((clause := " ".join(words)) + " "):
                raise InputError(
                    f"this demonstration voice would garble {clause!r}. It says only reports of certain "
                    f"forms, such as: {'; '.join(get_close_matches(clause, config.forms, _MAX_LISTED, 0))}"
                )
            count, parts = len(words), ceil(len(words) / config.most_words)
            phrases += [" ".join(words[i * count // parts : (i + 1) * count // parts]) for i in range(parts)]
        return phrases

    def prompt(self, phrase: str, reference: Reference | None) -> list[int]:
        return self.config.tokenize(phrase.split())


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+(?:'\w+)*", text.casefold())


def load_voice(name: str, path: Path) -> tuple[Checkpoint, Layout]:
    weights = Weights.load(path, KIND)
    try:
        config, tensors = VoiceConfig(**weights.settings), weights.tensors
        embeddings, head = tensors.pop("embeddings"), tensors.pop("head")
        blocks = Blocks(config.width, config.inner, config.layers).requires_grad_(False)
        blocks.load_state_dict(tensors)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"{name} does not hold a whole voice: {error}") from error
    layout = VoiceLayout(
        first_code=1,
        codebook_size=config.size,
        num_codebooks=config.slots,
        stop_token=STOP,
        codec=config.codec,
        temperature=_TEMPERATURE,
        top_k=50,
        config=config,
    )
    return blocks.as_checkpoint(name, embeddings, head, _CONTEXT), layout
