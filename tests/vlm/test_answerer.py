"""The detokenizer, the caches, and the choice of visual tokens."""

from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers

from foretell.decoding.jobs import complete
from foretell.models.tokenizer import Tokenizer
from foretell.vlm.detokenizer import Detokenizer
from foretell.vlm.images import ImageInput, Tile, TileOptions, keep_diverse
from foretell.vlm.merging import TileInput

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


@pytest.mark.parametrize("count", [1, 5, 20])
def test_so_many_tokens_are_kept_in_order(count):
    rows = torch.randn(20, 8, generator=torch.Generator().manual_seed(0))
    numbers = [rows.tolist().index(row) for row in keep_diverse(rows, count).tolist()]
    assert (numbers, len(numbers)) == (sorted(set(numbers)), count)


def test_rare_tokens_are_kept_before_the_copies_of_a_common_one():
    sky, things = torch.eye(4)[:1].repeat(13, 1), torch.eye(4)[1:]
    assert torch.equal(keep_diverse(torch.cat([sky, things]), 4), torch.eye(4))


def test_a_tile_that_nobody_waits_for_is_not_kept_half_done():
    def encode(tiles):
        try:
            yield from [None] * 3
            return tiles
        finally:
            ended.append("tile")

    ended, tile = [], Tile(TileInput(np.zeros(1)), 1)
    image = ImageInput([tile], 0, TileOptions(1), SimpleNamespace(encode_batch=encode, batch_tiles=1))
    first, second = image.encode(), image.encode()
    next(first), next(second)
    first.close()
    assert not ended
    second.close()
    assert ended == ["tile"]
    assert complete(image.encode()) == 1
