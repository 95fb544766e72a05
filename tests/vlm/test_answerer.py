"""The detokenizer, the caches, and the choice of visual tokens."""

import threading

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers

from foretell.decoding.encoding import ItemEncoder
from foretell.decoding.engine import Engine
from foretell.models.tokenizer import Tokenizer
from foretell.vlm.detokenizer import Detokenizer
from foretell.vlm.images import ImageInput, Tile, TileOptions, keep_diverse
from foretell.vlm.merging import TileInput
from tests.speech import wait_until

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


class Tower:
    """Its tiles are numbers. It records the batches that it starts, and waits inside the first until `go`."""

    def __init__(self, batch_tiles):
        self.batch_tiles, self.batches, self.running = batch_tiles, [], 0
        self.go, self._encoder = threading.Event(), ItemEncoder(self.encode_batch, batch_tiles)

    def image(self, *numbers):
        return ImageInput(
            [Tile(TileInput(np.array([n])), 1) for n in numbers], 0, TileOptions(9), self, self._encoder
        )

    def encode_batch(self, tiles):
        self.batches.append([int(tile.pixels[0]) for tile in tiles])
        self.running += 1
        try:
            yield
            while not self.go.is_set():
                yield
            return [tile.pixels for tile in tiles]
        finally:
            self.running -= 1


def test_streams_share_the_tower_s_batches_and_no_tile_is_encoded_twice():
    tower, submitted = Tower(batch_tiles=3), threading.Event()
    first, second = tower.image(1, 2), tower.image(3)
    tower.go.set()

    def hold():
        submitted.wait()
        yield

    with Engine() as engine:
        engine.submit(hold())
        futures = [engine.submit(image.encode()) for image in (first, second, first)]
        submitted.set()
        assert [future.result() for future in futures] == [2, 1, 0]
    assert tower.batches == [[1, 2, 3]]
    assert [int(tile.embeddings[0]) for tile in (*first.tiles, *second.tiles)] == [1, 2, 3]


def test_a_cancelled_job_s_tile_is_dropped_and_taken_over_by_one_that_waits():
    tower = Tower(batch_tiles=1)
    image = tower.image(1)
    with Engine() as engine:
        first, second = engine.submit(image.encode()), engine.submit(image.encode())
        wait_until(lambda: tower.batches)
        first.cancel()
        wait_until(lambda: len(tower.batches) == 2 and tower.running == 1)
        tower.go.set()
        assert second.result() == 1
