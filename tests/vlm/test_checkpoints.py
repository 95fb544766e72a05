"""The other SmolVLMs' configurations with random weights, beside transformers.

They are cut in depth and vocabulary. As in the published files, some defaults are left out.
"""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from foretell.decoding.jobs import complete
from foretell.kernels import select_backend
from foretell.models.checkpoint import Checkpoint
from foretell.vlm.family import Turn
from foretell.vlm.model import VisionLanguageModel
from tests.tiny_vlm import embed, picture, write_tiny_vlm

BASE_TOWER = {"hidden_size": 768, "image_size": 512, "num_attention_heads": 12, "patch_size": 16}
SO400M_TOWER = {"intermediate_size": 4304, "image_size": 384, "patch_size": 14}
SIZES = ("hidden_size", "intermediate_size", "rope_theta", "num_attention_heads", "num_key_value_heads")
# The model's type, its tower, its scale factor and its decoder's `SIZES`.
MODELS = {
    "SmolVLM-Instruct": ("idefics3", SO400M_TOWER, 3, (2048, 8192, 273768.0, 32, 32)),
    "SmolVLM2-2.2B": ("smolvlm", SO400M_TOWER, 3, (2048, 8192, 130000)),
    "SmolVLM2-500M-Video": ("smolvlm", BASE_TOWER, 4, (960, 2560, 100000, 15, 5)),
    "SmolVLM2-256M-Video": ("smolvlm", BASE_TOWER, 4, (576, 1536, 100000, 9, 3)),
}


def write(folder, model_type, tower, scale_factor, sizes):
    """Returns the model in transformers, and its picture processor."""
    import transformers

    write_tiny_vlm(folder)  # for its tokenizer
    config = json.loads((folder / "config.json").read_text())
    text = {key: config["text_config"][key] for key in ("vocab_size", "eos_token_id", "model_type")}
    text |= {"head_dim": 64, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "num_hidden_layers": 1}
    config |= {"model_type": model_type, "scale_factor": scale_factor, "pad_token_id": 0}
    config |= {"text_config": text | dict(zip(SIZES, sizes, strict=False))}
    config |= {"vision_config": tower | {"num_hidden_layers": 1}}
    (folder / "config.json").write_text(json.dumps(config))
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    size = tower["image_size"]
    processor |= {"max_image_size": {"longest_edge": size}, "size": {"longest_edge": 4 * size}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))

    torch.manual_seed(0)
    stock = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.from_pretrained(folder)
    )
    save_file(stock.state_dict(), folder / "model.safetensors")
    name = "SmolVLM" if model_type == "smolvlm" else "Idefics3"
    return stock, getattr(transformers, f"{name}ImageProcessorPil")(**processor)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_tiles_and_logits_are_those_of_transformers(tmp_path, monkeypatch, name):
    monkeypatch.setattr("foretell.models.weight_cache.MIN_CHECKPOINT_BYTES", 1 << 40)
    stock, processor = write(tmp_path, *MODELS[name])
    image, expected = Image.fromarray(picture(0, 150, 700)), None
    for precision, tolerance in (("fp32", 1e-4), (None, 0.04)):  # None is the default: the C kernels
        model = VisionLanguageModel(Checkpoint(str(tmp_path)), select_backend("cpu", precision, 1), 256)
        tiles = model.family.tile_image(image, model.family.max_tiles).tiles
        embeddings = embed(model.family, tiles[-1:])
        prompt = model.tokenize([Turn("user", [embeddings, "What is it?"])])
        hidden = complete(model.prefill(model.decoder.reserve(256), prompt)).features[:, -1]
        if expected is None:
            pixels = processor([image], return_tensors="pt")["pixel_values"]
            assert np.allclose(np.stack(tiles) / 127.5 - 1, pixels[0].permute(0, 2, 3, 1), atol=1e-5)
            expected = stock(torch.tensor([prompt.tokens[:-1]]), pixel_values=pixels[:, -1:]).logits[0]
        assert (model.decoder.logits(hidden) - expected).norm() < tolerance * expected.norm()
    (tmp_path / "model.safetensors").unlink()  # up to 440 MB, which pytest would keep
