"""A tokenizer of the tiny model's size that can spell JSON, with tokens that span several of its symbols."""

import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from foretell.decoding.grammar import GrammarCompiler
from tests.tiny_llama import VOCABULARY

END = VOCABULARY - 1
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "open": {"type": "boolean"},
        "kind": {"enum": ["cat", "cat food", "dog"]},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 4},
    },
    "required": ["name", "open", "kind", "sizes"],
}


def tiny_compiler(folder):
    merges = [('"', ","), ('"', ":"), ('"', "}"), ('"', "]"), ("Ġ", '"'), ("{", '"'), ("}", ","), (".", '",')]
    merges += [("Ġ", "["), ("Ġ[", '"'), ("Ġ[", "]")]
    merges += [(first, second) for first in "acdnot" for second in "aeiost"]
    symbols = [*'Ġ{}[]",:.-|', *string.digits, *string.ascii_lowercase]
    names = [*symbols, *map("".join, merges)]
    names += string.ascii_uppercase[: END - len(names)]
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return GrammarCompiler(folder / "tokenizer.json", VOCABULARY, [END])
