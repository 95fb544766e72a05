"""The detokenizer, the caches, and the choice of visual tokens."""

from types import SimpleNamespace

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers

from foretell.decoding.jobs import complete
from foretell.models.tokenizer import Tokenizer
from foretell.vlm.detokenizer import Detokenizer
from foretell.vlm.images import ImageInput, keep_diverse

BYTES = tokenizers.Tokenizer(
    models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
)
BYTES.pre_tokenizer, BYTES.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
ALPHABET = "ab é猫\n"


@given(
    st.text(ALPHABET, max_size=30),
    st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=3),
    st.randoms(),
)
def test_the_pieces_add_up_to_the_text_before_the_first_stop_string(text, stops, random):
    pieces = []
    detokenizer = Detokenizer(Tokenizer(BYTES), stops, lambda delta: pieces.append(delta.text))
    for token in BYTES.encode(text).ids:
        if detokenizer.stop_at_token([token]):
            break
        if random.random() < 0.5:
            detokenizer.flush()
    detokenizer.flush(final=True)
    text = text.lstrip()
    seen = next((text[:n] for n in range(len(text) + 1) if any(stop in text[:n] for stop in stops)), text)
    cut = min((seen.find(stop) for stop in stops if stop in seen), default=None)
    assert "".join(pieces) == seen[:cut].rstrip()
    assert detokenizer.stopped == (cut is not None)


@pytest.mark.parametrize(("share", "count"), [(0.25, 5), (0.5, 10), (1e-9, 1), (0.999, 20)])
def test_a_share_of_the_tokens_is_kept_in_order(share, count):
    rows = torch.randn(20, 8, generator=torch.Generator().manual_seed(0))
    kept = keep_diverse(rows.split(10), share)
    numbers = [rows.tolist().index(row) for tile in kept for row in tile.tolist()]
    assert len(kept) == 2
    assert (numbers, len(numbers)) == (sorted(set(numbers)), count)


def test_rare_tokens_are_kept_before_the_copies_of_a_common_one():
    sky, things = torch.eye(4)[:1].repeat(13, 1), torch.eye(4)[1:]
    assert torch.equal(torch.cat(keep_diverse([sky, things], 0.25)), torch.eye(4))


def test_a_tile_that_nobody_waits_for_is_not_kept_half_done():
    def encode(pixels):
        try:
            yield from [None] * 3
            return pixels
        finally:
            ended.append(pixels)

    ended = []
    image = ImageInput(b"", SimpleNamespace(tiles=["tile"], columns=1), SimpleNamespace(encode=encode))
    first, second = image.encode(), image.encode()
    next(first), next(second)
    first.close()
    assert not ended
    second.close()
    assert ended == ["tile"]
    assert complete(image.encode()) == 1
