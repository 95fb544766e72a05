"""How often int8 has fp32's top token, when both read the same text."""

from pathlib import Path

from torch import Tensor

from foretell.decoding.draft import Draft
from foretell.decoding.loop import verify
from foretell.models.llama import Llama
from foretell.models.tokenizer import Tokenizer

TEXTS = Path(__file__).with_name("texts.txt")
"""Model-written passages of many kinds, each under a line `=== kind`."""


def measure_agreement(exact: Llama, quantised: Llama, tokenizer: Tokenizer) -> dict[str, Tensor]:
    """For each kind of text, bool [positions]. Every position counts, near ties too."""
    agreement = {}
    for passage in TEXTS.read_text(encoding="utf-8").split("=== ")[1:]:
        kind, _, text = passage.partition("\n")
        tokens = tokenizer.encode(text).ids
        agreement[kind] = _top_tokens(exact, tokens) == _top_tokens(quantised, tokens)
    return agreement


def _top_tokens(model: Llama, tokens: list[int]) -> Tensor:
    model.backend.claim_threads()
    state = model.reserve(len(tokens))
    hidden = verify(model, [(state, tokens, Draft())])[2].hidden
    model.release(state)
    return model.logits(hidden).argmax(-1)
