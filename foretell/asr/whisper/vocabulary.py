"""Whisper's tokens: text, languages and the prompt that sets a task."""

import unicodedata
from collections.abc import Collection, Iterable, Sequence

from foretell.api.errors import ModelError, OptionError
from foretell.api.options import Task
from foretell.models.checkpoint import Checkpoint


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves and the others as code points from 256 up."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_BYTES = _byte_alphabet()
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "MYANMAR")


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint, multilingual: bool) -> None:
        tokenizer = checkpoint.tokenizer()

        def special(name: str) -> int:
            token = tokenizer.token_to_id(f"<|{name}|>")
            if token is None:
                raise ModelError(f"the tokenizer of {checkpoint.name} has no <|{name}|>")
            return token

        self.end, self.start = special("endoftext"), special("startoftranscript")
        self._previous, self._no_timestamps = special("startofprev"), special("notimestamps")
        self.no_speech = self._no_timestamps - 1  # its name differs between checkpoints
        self._tasks = {task: special(task) for task in ("translate", "transcribe")}
        self.multilingual = multilingual
        tokens = range(self.start + 1, self._tasks["translate"])
        self.languages = {str(tokenizer.id_to_token(token))[2:-2]: token for token in tokens}
        if not self.multilingual:
            self.languages = {"en": self.languages["en"]}

        # Without the added tokens, a prompt that spells one of them stays text.
        self._text = tokenizer.without_added_tokens()

    def resolve(self, codes: Sequence[str]) -> tuple[str, ...]:
        """The model's codes for these (`en-US` is `en`), or all that it knows if there are none."""
        resolved = tuple(
            dict.fromkeys(code.strip().lower().replace("_", "-").partition("-")[0] for code in codes)
        )
        if unknown := [code for code in resolved if code not in self.languages]:
            raise OptionError(
                f"this model has no language {unknown[0]!r}; it has {' '.join(sorted(self.languages))}"
            )
        return resolved or tuple(self.languages)

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise OptionError(f"a prompt or hot word is not valid Unicode: {error.reason}") from error
        return list(self._text.encode(text).ids)

    def spellings(self, phrase: str, suppressed: Collection[int]) -> list[list[int]]:
        """The ways in which Whisper would write a phrase: as it is given, and with a capital first letter."""
        text = " ".join(phrase.split())
        forms = {" " + text, " " + text[0].upper() + text[1:]}
        if unicodedata.name(text[0], "").startswith(_UNSPACED_SCRIPTS):
            forms.add(text)
        spellings = [self.encode(form) for form in sorted(forms)]
        if banned := [token for tokens in spellings for token in tokens if token in suppressed]:
            raise OptionError(f"Whisper never writes the {self.decode(banned[:1]).strip()!r} in {phrase!r}")
        return spellings

    def prompt(self, context: Sequence[int], language: str, task: Task) -> list[int]:
        previous = [self._previous, *context] if context else []
        setting = [self.languages[language], self._tasks[task]] if self.multilingual else []
        return [*previous, self.start, *setting, self._no_timestamps]

    def spells_like(self, other: "Vocabulary") -> bool:
        """Whether both have the same text tokens. Their special tokens may differ."""
        ours, theirs = self._text.id_to_token, other._text.id_to_token
        return self.end == other.end and all(ours(token) == theirs(token) for token in range(self.end))

    def spell(self, token: int) -> bytes:
        """A token may hold part of a character."""
        return (
            b"" if token >= self.end else bytes(map(_BYTES.__getitem__, self._text.id_to_token(token) or ""))
        )

    def decode(self, tokens: Iterable[int]) -> str:
        """Bytes that complete no character are left out rather than shown as U+FFFD."""
        return b"".join(map(self.spell, tokens)).decode(errors="ignore")
