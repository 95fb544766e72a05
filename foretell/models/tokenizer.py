"""A checkpoint's tokenizer. This is the only module that calls the `tokenizers` library.

The library has two interfaces. From version 1.0, a tokenizer is compiled before use, and settings are
arguments of `encode`. Before that, they are attributes. Both are needed: a fresh install has the new one,
and an install beside transformers 5 has the old one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

_COMPILES = hasattr(tokenizers.Tokenizer, "compile")


class Tokenizer:
    """Text to tokens and back. It never pads or truncates, whatever `tokenizer.json` says."""

    def __init__(self, source: Any, *, split_special_tokens: bool = False) -> None:
        """`source` is a `tokenizers.Tokenizer` of either interface.

        With `split_special_tokens`, text that spells a special token is encoded as ordinary text.
        """
        self._source = source
        if _COMPILES:
            self._tokenizer = self._source.compile()
            self._encode = partial(
                self._tokenizer.encode,
                encode_special_tokens=split_special_tokens,
                padding=None,
                truncation=None,
            )
        else:
            self._tokenizer = self._source
            self._tokenizer.encode_special_tokens = split_special_tokens
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()
            self._encode = self._tokenizer.encode

    def without_added_tokens(self) -> "Tokenizer":
        """An encoder of the same vocabulary in which no text becomes an added token, special or not."""
        bare = tokenizers.Tokenizer(self._source.model)
        bare.pre_tokenizer = self._source.pre_tokenizer
        return Tokenizer(bare)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> tokenizers.Encoding:
        encoding: tokenizers.Encoding = self._encode(text, add_special_tokens=add_special_tokens)
        return encoding

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens))

    def decode_stream(self) -> Callable[[int], str | None]:
        """A function from the next token to the text that it completes, if any. It skips special tokens."""
        if _COMPILES:
            step: Callable[[int], str | None] = self._tokenizer.decode_stream(skip_special_tokens=True).step
            return step
        return partial(DecodeStream(skip_special_tokens=True).step, self._tokenizer)

    def token_to_id(self, token: str) -> int | None:
        number: int | None = self._tokenizer.token_to_id(token)
        return number

    def id_to_token(self, number: int) -> str | None:
        token: str | None = self._tokenizer.id_to_token(number)
        return token

    def get_vocab(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def get_vocab_size(self) -> int:
        return int(self._tokenizer.get_vocab_size())
