"""Which patches are merged, and what the vision tower makes of merged ones."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from foretell.decoding.jobs import complete
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.vlm.idefics3 import Idefics3
from foretell.vlm.merging import PatchMerger, TileInput
from tests.tiny_vlm import picture, write_tiny_vlm

MERGER = PatchMerger(8, 8, 4, np.arange(64) == 63)  # four cells of 16 patches, and a register
NOISE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)


def test_only_blank_rims_are_merged():
    tile = np.full((96, 96, 3), 230, np.uint8)
    tile[3, 3, 2] = 190  # a faint mark, in one channel of the first patch
    merger = PatchMerger(8, 12, 4, np.arange(144) == 143)
    merged, whole = merger.merge([tile, NOISE.repeat(2, 0).repeat(2, 1)[:96, :96]], True, 1)
    marked, near, far = np.hsplit(np.bincount(merged.groups)[merged.groups].reshape(12, 12)[:4], 3)
    assert marked.tolist() == [[1, 2, 3, 3], [2, 1, 1, 3], [3, 1, 1, 3], [3] * 4]
    assert near.tolist() == [[3] * 4, [3, 1, 1, 3], [3, 1, 1, 3], [3] * 4]
    assert far.tolist() == [[12] * 4, [12, 1, 1, 12], [12, 1, 1, 12], [12] * 4]
    assert (merged.groups == merged.groups[143]).sum() == 1
    assert merged.kept is whole.groups is whole.kept is None


def test_an_empty_tile_is_skipped_but_never_the_whole_picture():
    empty = np.full((64, 64, 3), (250, 20, 20), np.uint8)
    skipped, whole = MERGER.merge([empty, empty], True, 1)
    assert (skipped.kept.any(), whole.kept) == (False, None)
    for tiles, merge_blank in (([empty], True), ([empty, empty], False)):
        assert all(tile.groups is tile.kept is None for tile in MERGER.merge(tiles, merge_blank, 1))


def test_the_whole_picture_is_kept_first_and_then_the_cells_of_most_detail():
    faint = NOISE // 4
    faint[32:, :32] = NOISE[32:, :32]
    first, second, whole = MERGER.merge([NOISE // 3, faint, NOISE // 8], False, 5 / 12)
    assert (first.kept.any(), second.kept.tolist(), whole.kept) == (False, [0, 0, 1, 0], None)
    assert second.groups.max() + 1 == 16 + 3 + 1  # one cell's patches, the other cells, and the register


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("int8", 0.03), ("bf16", 0.05)])
def test_merging_equal_patches_changes_nothing_and_nor_does_a_batch(tmp_path, precision, tolerance):
    path = f"{write_tiny_vlm(tmp_path)}/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    positions = tensors["model.vision_model.embeddings.position_embedding.weight"]
    positions[:40] = positions[0].clone()
    save_file(tensors, path, metadata={"format": "pt"})
    family = Idefics3(Checkpoint(str(tmp_path)), select_backend("cpu", precision, 1))
    tile, kept = picture(0, 64, 64), np.arange(16) % 3 == 0
    tile[:40] = 200
    inputs = [TileInput(tile), TileInput(NOISE), TileInput(tile, np.maximum(np.arange(64) - 39, 0), kept)]
    plain, other = (complete(family.encode_batch([each]))[0] for each in inputs[:2])
    batch = complete(family.encode_batch(inputs))
    for actual, expected in zip(batch, (plain, other, plain[torch.from_numpy(kept)]), strict=True):
        assert (actual - expected).float().norm() <= tolerance * expected.float().norm()
