"""Whisper's tokens: text, words, languages and the special tokens that set a task."""

import codecs
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from foretell.api.errors import ModelError, OptionError
from foretell.api.options import Task
from foretell.asr.language import split_tag
from foretell.models.checkpoint import Checkpoint

_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "MYANMAR")
_CLOSING_PUNCTUATION = re.compile(r"\s*[.,?!:;…»]+")


def _byte_decoder() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others as code points from 256 up."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTE_DECODER = _byte_decoder()


@dataclass
class WordSpan:
    """A word, with its punctuation and any space before it, and the range of its tokens."""

    text: str
    start: int
    spoken_end: int
    """The tokens from here to `end` are trailing punctuation."""
    end: int


class WhisperTokenizer:
    def __init__(self, checkpoint: Checkpoint, multilingual: bool) -> None:
        tokenizer = checkpoint.tokenizer()

        def special(name: str) -> int:
            token = tokenizer.token_to_id(f"<|{name}|>")
            if token is None:
                raise ModelError(f"the tokenizer of {checkpoint.name} has no <|{name}|>")
            return token

        self.eot, self.sot = special("endoftext"), special("startoftranscript")
        self._sot_prev, self._no_timestamps = special("startofprev"), special("notimestamps")
        self.no_speech = self._no_timestamps - 1  # its name differs between checkpoints
        self._task_tokens = {task: special(task) for task in ("translate", "transcribe")}
        self.multilingual = multilingual
        tokens = range(self.sot + 1, self._task_tokens["translate"])
        self.language_tokens = {str(tokenizer.id_to_token(token))[2:-2]: token for token in tokens}
        if not self.multilingual:
            self.language_tokens = {"en": self.language_tokens["en"]}

        # With no added tokens, a prompt that contains "<|endoftext|>" stays ordinary text.
        self._text = tokenizer.without_added_tokens()

    def resolve_languages(self, tags: Sequence[str]) -> tuple[str, ...]:
        """The model's codes for these tags (`en-US` is `en`), or all of its codes if there are no tags."""
        known = self.language_tokens
        codes = tuple(dict.fromkeys(split_tag(tag)[0] for tag in tags))
        if unknown := [code for code in codes if code not in known]:
            raise OptionError(f"this model has no language {unknown[0]!r}; it has {' '.join(sorted(known))}")
        return codes or tuple(known)

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise OptionError(f"a prompt or hot word is not valid Unicode: {error.reason}") from error
        return list(self._text.encode(text).ids)

    def encode_variants(self, phrase: str, suppressed: Collection[int]) -> list[list[int]]:
        """The ways in which Whisper would write a hot word: as given, and with a capital first letter."""
        text = " ".join(phrase.split())
        forms = {" " + text, " " + text[0].upper() + text[1:]}
        if unicodedata.name(text[0], "").startswith(_UNSPACED_SCRIPTS):
            forms.add(text)
        variants = [self.encode(form) for form in sorted(forms)]
        if banned := [token for tokens in variants for token in tokens if token in suppressed]:
            raise OptionError(f"Whisper never writes the {self.decode(banned[:1]).strip()!r} in {phrase!r}")
        return variants

    def initial_tokens(self, prompt: Sequence[int], language: str, task: Task) -> list[int]:
        """What the decoder reads before the text: the user's prompt, if any, and the start sequence."""
        previous = [self._sot_prev, *prompt] if prompt else []
        setting = [self.language_tokens[language], self._task_tokens[task]] if self.multilingual else []
        return [*previous, self.sot, *setting, self._no_timestamps]

    def has_same_text_tokens(self, other: "WhisperTokenizer") -> bool:
        ours, theirs = self._text.id_to_token, other._text.id_to_token
        return self.eot == other.eot and all(ours(token) == theirs(token) for token in range(self.eot))

    def token_bytes(self, token: int) -> bytes:
        """A token's UTF-8 bytes, which may be only part of a character. A special token has none."""
        characters = self._text.id_to_token(token) if token < self.eot else None
        return bytes(map(_BYTE_DECODER.__getitem__, characters or ""))

    def decode(self, tokens: Iterable[int]) -> str:
        """The tokens' text. Bytes that complete no character are left out, and not shown as U+FFFD."""
        return b"".join(map(self.token_bytes, tokens)).decode(errors="ignore")

    def split_words(self, tokens: Sequence[int], spaced: bool) -> list[WordSpan]:
        """Start a word at each space or, in a script that has no spaces, at each whole character."""
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        words: list[WordSpan] = []
        start, text = 0, ""
        for index, token in enumerate(tokens):
            text += utf8.decode(self.token_bytes(token))
            if utf8.getstate()[0] and index + 1 < len(tokens):
                continue  # in the middle of a character
            has_letters = any(character.isalnum() for character in text)
            if not words:
                starts_word = True
            elif _CLOSING_PUNCTUATION.fullmatch(text) or words[-1].spoken_end == words[-1].start:
                # French puts a space before closing punctuation. Opening punctuation joins the next word.
                starts_word = False
            else:
                latin = words[-1].text[-1:].isascii() and text.isascii()
                starts_word = text[:1].isspace() or (has_letters and not spaced and not latin)
            if starts_word:
                words.append(WordSpan("", start, start, start))
            words[-1].text += text
            words[-1].end = start = index + 1
            if has_letters:
                words[-1].spoken_end = start
            text = ""
        if len(words) > 1 and words[-1].spoken_end == words[-1].start:
            closing = words.pop()
            words[-1].text, words[-1].end = words[-1].text + closing.text, closing.end
        return [word for word in words if word.spoken_end > word.start]
