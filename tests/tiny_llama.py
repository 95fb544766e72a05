"""A Llama-family checkpoint with random weights, small enough for Triton's interpreter."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

VOCABULARY = 96


def write_tiny_llama(folder, seed=0, noise=0.0, **changes):
    """Write it to `folder` and return the folder's name. `changes` are entries of config.json.

    `noise` disturbs every weight, which makes a model that often agrees with that of the same seed.
    """
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": False,
    } | changes
    generator, disturber = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed + 1000)

    def random(*shape):
        return torch.randn(shape, generator=generator) + noise * torch.randn(shape, generator=disturber)

    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    # (outputs, inputs, gain). Attention is sharp, so a wrong mask, position or KV row changes the tokens.
    projections = {
        "self_attn.q_proj": (queries, width, 1.5),
        "self_attn.k_proj": (keys, width, 1.5),
        "self_attn.v_proj": (keys, width, 1.0),
        "self_attn.o_proj": (width, queries, 1.0),
        "mlp.gate_proj": (inner, width, 1.0),
        "mlp.up_proj": (inner, width, 1.0),
        "mlp.down_proj": (width, inner, 1.0),
    }
    norms = {"input_layernorm": width, "post_attention_layernorm": width}
    if config["model_type"] == "qwen3":
        norms |= {"self_attn.q_norm": size, "self_attn.k_norm": size}

    tensors = {"model.embed_tokens.weight": random(config["vocab_size"], width)}
    tensors["model.norm.weight"] = 1 + 0.2 * random(width)
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = random(config["vocab_size"], width) * 3 / width**0.5
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs, gain) in projections.items():
            tensors[f"model.layers.{layer}.{name}.weight"] = random(outputs, inputs) * gain / inputs**0.5
            biased = config.get("mlp_bias" if name.startswith("mlp") else "attention_bias")
            if biased or (config["model_type"] == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj"))):
                tensors[f"model.layers.{layer}.{name}.bias"] = 0.3 * random(outputs)
        for name, length in norms.items():
            tensors[f"model.layers.{layer}.{name}.weight"] = 1 + 0.2 * random(length)

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)
