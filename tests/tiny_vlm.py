"""An Idefics3 checkpoint with random weights: tiles of 64 pixels and 16 tokens, and a token for each byte."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from foretell.decoding.jobs import complete
from foretell.vlm.family import ImageEmbeddings
from foretell.vlm.merging import TileInput
from tests.tiny_llama import write_tiny_llama

_SPECIAL = ["<|im_start|>", "<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"]
_SPECIAL += [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]


def picture(seed, height=90, width=120):
    """Blocks of colour, as a uint8 array."""
    blocks = np.random.default_rng(seed).integers(0, 256, (-(-height // 15), -(-width // 15), 3), np.uint8)
    return blocks.repeat(15, 0).repeat(15, 1)[:height, :width].copy()


def embed(family, tiles, columns=0):
    """The `ImageEmbeddings` of these tiles, with nothing merged."""
    rows = complete(family.encode_batch([TileInput(tile) for tile in tiles]))
    return ImageEmbeddings(range(len(rows)), rows, columns)


def write_tiny_vlm(folder, seed=0, **changes):
    """Returns the folder's name. The model writes letters and spaces, and never ends an answer itself."""
    folder = Path(folder)
    alphabet = {
        character: number for number, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))
    }
    tokenizer = Tokenizer(models.BPE(alphabet, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    end = tokenizer.token_to_id("<end_of_utterance>")
    write_tiny_llama(folder, seed, vocab_size=tokenizer.get_vocab_size(), eos_token_id=end, **changes)
    tokenizer.save(str(folder / "tokenizer.json"))

    stored = load_file(folder / "model.safetensors")
    tensors = {name.replace("model.", "model.text_model."): tensor.clone() for name, tensor in stored.items()}
    spoken = torch.zeros(tokenizer.get_vocab_size(), 1)
    spoken[tokenizer.encode("abcdefghijklmnopqrstuvwxyz ").ids] = 1
    tensors["lm_head.weight"] *= spoken
    generator = torch.Generator().manual_seed(seed)

    def add(name, *shape, mean=0.0, bias=True):
        weight = torch.randn(shape, generator=generator)
        tensors[f"model.{name}.weight"] = mean + weight * (0.2 if mean else np.prod(shape[1:]) ** -0.5)
        if bias:
            tensors[f"model.{name}.bias"] = 0.1 * torch.randn(shape[0], generator=generator)

    add("vision_model.embeddings.patch_embedding", 64, 3, 8, 8)
    add("vision_model.embeddings.position_embedding", 64, 64, bias=False)
    add("vision_model.post_layernorm", 64, mean=1.0)
    add("connector.modality_projection.proj", 128, 256, bias=False)
    for layer in ("vision_model.encoder.layers.0", "vision_model.encoder.layers.1"):
        for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
            add(f"{layer}.self_attn.{name}", 64, 64)
        add(f"{layer}.layer_norm1", 64, mean=1.0)
        add(f"{layer}.layer_norm2", 64, mean=1.0)
        add(f"{layer}.mlp.fc1", 96, 64)
        add(f"{layer}.mlp.fc2", 64, 96)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

    vision = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 1}
    files = {
        "config": {
            "model_type": "idefics3",
            "image_token_id": tokenizer.token_to_id("<image>"),
            "scale_factor": 2,
            "text_config": json.loads((folder / "config.json").read_text()),
            "vision_config": vision | {"image_size": 64, "patch_size": 8},
        },
        "preprocessor_config": {
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "max_image_size": {"longest_edge": 64},
            "size": {"longest_edge": 256},
        },
        "tokenizer_config": {"bos_token": "<|im_start|>"},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)
