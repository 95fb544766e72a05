"""A tiny checkpoint beside transformers, and checkpoints that are refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from foretell import Describer, ModelError, ModelOptions
from foretell.decoding.jobs import complete
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.vlm import model as vlm
from foretell.vlm.family import Turn
from tests.tiny_llama import write_tiny_llama
from tests.tiny_vlm import embed, picture, write_tiny_vlm


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("int8", 0.12), ("bf16", 0.12)])
@torch.no_grad()
def test_tiled_pictures_give_the_states_and_attention_of_transformers(tmp_path, precision, tolerance):
    from transformers import Idefics3Model

    checkpoint = Checkpoint(write_tiny_vlm(tmp_path))
    model = vlm.VisionLanguageModel(checkpoint, select_backend("cpu", precision, 1), 512)
    tiled = [
        model.family.tile_image(Image.fromarray(picture(seed)), max_tiles)
        for seed, max_tiles in ((0, 10), (1, 1))
    ]
    images = [embed(model.family, *image) for image in tiled]
    prompt = model.tokenize([Turn("user", [*images, "Which?"])])
    prefill = complete(model.prefill(model.decoder.reserve(300), prompt))

    stock = Idefics3Model.from_pretrained(tmp_path, attn_implementation="eager")
    stock.text_model.norm = torch.nn.Identity()
    pixels = (
        torch.from_numpy(np.stack([p for image in tiled for p in image.tiles])).permute(0, 3, 1, 2) / 127.5
        - 1
    )
    expected = stock(torch.tensor([prompt.tokens[:-1]]), pixel_values=pixels[None], output_attentions=True)
    attention = expected.attentions[-1][0, :, -vlm.QUERY_TOKENS :].mean((0, 1))
    for actual, wanted in (
        (prefill.features[:, -1], expected.last_hidden_state[0]),
        (prefill.attention, attention),
    ):
        assert (actual.float() - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 900), (900, 2), (64, 64), (65, 300)])
def test_no_shape_of_picture_exceeds_max_tiles(tmp_path, height, width):
    family = vlm.Idefics3(Checkpoint(write_tiny_vlm(tmp_path)), select_backend("cpu", "fp32", 1))
    for max_tiles in range(1, 19):
        tiles = family.tile_image(Image.fromarray(picture(0, height, width)), max_tiles)
        assert 1 <= len(tiles.tiles) <= max_tiles
        assert {tile.shape for tile in tiles.tiles} == {(64, 64, 3)}


def test_a_checkpoint_of_another_kind_is_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match=r"not a vision-language model.*'llama'"):
        Describer(ModelOptions(model=write_tiny_llama(tmp_path)))


def test_a_missing_setting_is_named(tmp_path):
    path = Path(write_tiny_vlm(tmp_path), "preprocessor_config.json")
    path.write_text(json.dumps({key: v for key, v in json.loads(path.read_text()).items() if key != "size"}))
    with pytest.raises(ModelError, match="lacks 'size'"):
        Describer(ModelOptions(model=str(tmp_path)))
