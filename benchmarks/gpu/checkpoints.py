"""Random checkpoints in the shapes of the default models, in folders that have those models' hub names.

A `tiny` one has fewer layers and heads. It keeps the widths and vocabulary that the shipped drafter needs.
"""

import json
import math
import string
from dataclasses import asdict, replace
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from foretell.api.modalities import ASR, VLM
from foretell.api.options import FINAL_MODEL
from foretell.models.checkpoint import Checkpoint
from foretell.models.small_llama import Blocks
from foretell.models.weights import Weights, fingerprint

Shapes = dict[str, tuple[int, ...]]
VOICE, WORD = "voice.safetensors", "ready"

SMOLVLM = {
    **{"model_type": "llama", "vocab_size": 49_280, "hidden_size": 960, "intermediate_size": 2560},
    **{"num_hidden_layers": 32, "num_attention_heads": 15, "num_key_value_heads": 5, "head_dim": 64},
    "max_position_embeddings": 8192,
}
TINY_DECODER = {
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}


def random_tensor(name: str, shape: tuple[int, ...], device: torch.device | None = None) -> Tensor:
    """A matrix keeps its input's size, a bias is small, and any other vector is a gain of 1."""
    if len(shape) == 1 and "bias" not in name:
        return torch.ones(shape, device=device)
    return torch.randn(shape, device=device).mul_(math.prod(shape[1:]) ** -0.5 if shape[1:] else 0.02)


def _layers(prefix: str, shapes: Shapes, bias: bool = True) -> Shapes:
    """From the shapes of layers' weights to those of their tensors."""
    weights = {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}
    return weights | {f"{prefix}{name}.bias": shape[:1] for name, shape in shapes.items() if bias}


def _attention(name: str, width: int, out: str = "out") -> Shapes:
    return {f"{name}.{part}_proj": (width, width) for part in ("q", "k", "v", out)}


def _random(shapes: Shapes, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    torch.manual_seed(0)
    return {name: random_tensor(name, shape).to(dtype) for name, shape in shapes.items()}


def _save(name: str, tensors: dict[str, Tensor], tokenizer: Tokenizer | None, **files: Any) -> None:
    Path(name).mkdir(parents=True)
    save_file(tensors, f"{name}/model.safetensors")
    if tokenizer is not None:
        tokenizer.save(f"{name}/tokenizer.json")
    for file, content in files.items():
        Path(name, f"{file}.json").write_text(json.dumps(content))


def _vocabulary(first: list[str], space: str, size: int) -> dict[str, int]:
    words = (space + "".join(letters) for letters in product(string.ascii_lowercase, repeat=4))
    return {token: number for number, token in enumerate([*first, *islice(words, size - len(first))])}


def _byte_tokenizer(size: int, special: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(
        models.BPE(_vocabulary(sorted(pre_tokenizers.ByteLevel.alphabet()), "\u0120", size), [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer


def _refit(shipped: Path, kind: str, model: str) -> None:
    """Save a shipped drafter as KIND.safetensors, with the random checkpoint's fingerprint."""
    weights = replace(Weights.load(shipped, kind), fingerprint=fingerprint(Checkpoint(model)))
    weights.save(Path(f"{kind}.safetensors"))


def write_whisper(tiny: bool) -> None:
    """whisper-base. Its text ends after a sentence's worth of tokens."""
    from foretell.asr.hybrid.decoder import KIND, SHIPPED

    (layers, heads, inner, length), width, end = (1, 4, 64, 8) if tiny else (6, 8, 2048, 36), 512, 50_257
    block = _attention("self_attn", width) | {"fc1": (inner, width), "fc2": (width, inner)}
    block |= {"self_attn_layer_norm": (width,), "final_layer_norm": (width,)}
    cross = _attention("encoder_attn", width) | {"encoder_attn_layer_norm": (width,)}
    ends = {"encoder.conv1": (width, 80, 3), "encoder.conv2": (width, width, 3)}
    shapes = _layers("model.", ends | {"encoder.layer_norm": (width,), "decoder.layer_norm": (width,)})
    tables = {"encoder.embed_positions": 1500, "decoder.embed_positions": 448, "decoder.embed_tokens": 51_865}
    shapes |= _layers("model.", {name: (rows, width) for name, rows in tables.items()}, bias=False)
    for layer in range(layers):
        shapes |= _layers(f"model.encoder.layers.{layer}.", block)
        shapes |= _layers(f"model.decoder.layers.{layer}.", block | cross)
    tensors = _random(shapes)
    # The positions outweigh the tokens, or tied embeddings would repeat one. The later ones end the text.
    positions, tokens = (tensors[f"model.decoder.embed_{name}.weight"] for name in ("positions", "tokens"))
    positions[length:] = 4 * tokens[end]
    positions *= 2 * width**0.5
    tokens *= 6
    special = (
        "endoftext startoftranscript en de translate transcribe startoflm startofprev nospeech notimestamps"
    )
    config = {
        **{"model_type": "whisper", "vocab_size": len(tokens), "d_model": width, "num_mel_bins": 80},
        **{"encoder_layers": layers, "encoder_attention_heads": heads, "max_source_positions": 1500},
        **{"decoder_layers": layers, "decoder_attention_heads": heads, "max_target_positions": 448},
        "begin_suppress_tokens": [220, end],
    }
    _save(
        ASR.default_model, tensors, _byte_tokenizer(end, [f"<|{x}|>" for x in special.split()]), config=config
    )
    _refit(SHIPPED, KIND, ASR.default_model)


def write_parakeet(tiny: bool) -> None:
    layers, width, channels, size, vocab = (1, 128, 16, 64, 99) if tiny else (24, 1024, 256, 640, 8193)
    stem = {f"layers.{index}": (channels, 1, 3, 3) for index in (0, 2, 5)} | {
        "linear": (width, 16 * channels)
    }
    stem |= {f"layers.{index}": (channels, channels, 1, 1) for index in (3, 6)}
    shapes = _layers("encoder.subsampling.", stem) | {"decoder.embedding.weight": (vocab, size)}
    head = {"encoder_projector": (size, width), "decoder.decoder_projector": (size, size)}
    shapes |= _layers("", head | {"joint.head": (vocab + 5, size)})
    for name in ("ih_l0", "hh_l0", "ih_l1", "hh_l1"):
        shapes |= {f"decoder.lstm.weight_{name}": (4 * size, size), f"decoder.lstm.bias_{name}": (4 * size,)}
    block = _attention("self_attn", width, "o") | {"self_attn.relative_k_proj": (width, width)}
    block |= {"conv.pointwise_conv1": (2 * width, width, 1), "conv.pointwise_conv2": (width, width, 1)}
    block |= {"conv.depthwise_conv": (width, 1, 9)}
    for name in ("feed_forward1", "feed_forward2"):
        block |= {f"{name}.linear1": (4 * width, width), f"{name}.linear2": (width, 4 * width)}
    norms = (
        "norm_feed_forward1",
        "norm_feed_forward2",
        "norm_self_att",
        "norm_conv",
        "norm_out",
        "conv.norm",
    )
    for prefix in (f"encoder.layers.{layer}." for layer in range(layers)):
        shapes |= _layers(prefix, block, bias=False) | _layers(prefix, dict.fromkeys(norms, (width,)))
        shapes |= {f"{prefix}self_attn.bias_{name}": (width // 128, 128) for name in "uv"}
        shapes |= {f"{prefix}conv.norm.running_{name}": (width,) for name in ("mean", "var")}
    tokenizer = Tokenizer(models.BPE(_vocabulary(["<unk>", "\u2581the"], "\u2581", vocab - 1), []))
    encoder = {"num_hidden_layers": layers, "num_mel_bins": 128, "scale_input": False}
    _save(
        FINAL_MODEL,
        _random(shapes),
        tokenizer,
        config={"model_type": "parakeet_tdt", "encoder_config": encoder},
    )


def write_wav2vec2(name: str) -> None:
    """A tiny one, for tests. As in wav2vec2-base, its first convolution has a norm over time."""
    width, channels, kernels = 128, 32, [10, 3, 3, 3, 3, 2, 2]
    convs = {f"{n}.conv": (channels, channels if n else 1, kernel) for n, kernel in enumerate(kernels)}
    shapes = _layers("wav2vec2.feature_extractor.conv_layers.", convs | {"0.layer_norm": (channels,)})
    shapes |= _layers("wav2vec2.feature_projection.", {"projection": (width, channels)})
    shapes |= _layers("", {"wav2vec2.encoder.layer_norm": (width,), "lm_head": (32, width)})
    positions = {"weight_g": (16,), "weight_v": (width, width // 4, 16), "bias": (width,)}
    shapes |= {f"wav2vec2.encoder.pos_conv_embed.conv.{key}": shape for key, shape in positions.items()}
    block = _attention("attention", width) | {"layer_norm": (width,), "final_layer_norm": (width,)}
    block |= {f"feed_forward.{part}_dense": (width, width) for part in ("intermediate", "output")}
    for layer in range(2):
        shapes |= _layers(f"wav2vec2.encoder.layers.{layer}.", block)
    config = {
        **{"model_type": "wav2vec2", "conv_kernel": kernels, "conv_stride": [5, 2, 2, 2, 2, 2, 2]},
        **{"feat_extract_norm": "group", "do_stable_layer_norm": False, "layer_norm_eps": 1e-5},
        **{"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2},
        **{"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4},
    }
    _save(name, _random(shapes), None, config=config, vocab={})


def llama_shapes(config: dict[str, Any], prefix: str = "model.") -> Shapes:
    width, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    block = {
        **{"self_attn.q_proj": (queries, width), "self_attn.o_proj": (width, queries)},
        **{"self_attn.k_proj": (keys, width), "self_attn.v_proj": (keys, width)},
        **{"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)},
        **{"input_layernorm": (width,), "post_attention_layernorm": (width,)},
    }
    shapes = _layers(prefix, {"embed_tokens": (vocab, width), "norm": (width,)}, bias=False)
    for layer in range(config["num_hidden_layers"]):
        shapes |= _layers(f"{prefix}layers.{layer}.", block, bias=False)
    return shapes | {"lm_head.weight": (vocab, width)}


def write_smolvlm(tiny: bool) -> None:
    """SmolVLM-500M. It never ends an answer itself."""
    from foretell.vlm.eagle import KIND, SHIPPED

    layers, width, side, across = (1, 64, 128, 2) if tiny else (12, 768, 512, 4)
    text, tower = SMOLVLM | TINY_DECODER if tiny else SMOLVLM, "model.vision_model."
    shapes = llama_shapes(text, "model.text_model.")
    shapes |= _layers(tower, {"embeddings.patch_embedding": (width, 3, 16, 16), "post_layernorm": (width,)})
    shapes[f"{tower}embeddings.position_embedding.weight"] = (side // 16) ** 2, width
    shapes["model.connector.modality_projection.proj.weight"] = 960, 16 * width
    block = _attention("self_attn", width) | {"mlp.fc1": (4 * width, width), "mlp.fc2": (width, 4 * width)}
    for layer in range(layers):
        shapes |= _layers(
            f"{tower}encoder.layers.{layer}.", block | {f"layer_norm{n}": (width,) for n in (1, 2)}
        )
    special = ["<|im_start|>", "<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"]
    special += [f"<row_{row}_col_{column}>" for row, column in product(range(1, 5), repeat=2)]
    vision = {"num_hidden_layers": layers, "num_attention_heads": width // 64, "hidden_size": width}
    vision |= {"image_size": side, "patch_size": 16}
    _save(
        VLM.default_model,
        _random(shapes, torch.bfloat16),
        _byte_tokenizer(49_280 - len(special), special),
        config={"model_type": "idefics3", "scale_factor": 4, "text_config": text, "vision_config": vision},
        preprocessor_config={
            **{"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
            **{"max_image_size": {"longest_edge": side}, "size": {"longest_edge": across * side}},
        },
        tokenizer_config={"bos_token": special[0]},
    )
    _refit(SHIPPED, KIND, VLM.default_model)


def write_mimi(tiny: bool) -> None:
    from foretell.tts.codecs import MIMI

    (layers, width), ratios = (1, 64) if tiny else (8, 512), [8, 6, 5, 4]
    shapes = {"upsample.conv.weight": (width, 1, 4)}
    for kind, books in ("semantic", 1), ("acoustic", 3):
        prefix = f"quantizer.{kind}_residual_vector_quantizer."
        shapes[f"{prefix}output_proj.weight"] = width, 256, 1
        for book in (f"{prefix}layers.{index}.codebook." for index in range(books)):
            shapes |= {f"{book}embed_sum": (2048, 256), f"{book}cluster_usage": (2048,)}
    block = _attention("self_attn", width, "o") | {
        "mlp.fc1": (4 * width, width),
        "mlp.fc2": (width, 4 * width),
    }
    for prefix in (f"decoder_transformer.layers.{layer}." for layer in range(layers)):
        shapes |= _layers(prefix, block, bias=False)
        shapes |= _layers(prefix, {"input_layernorm": (width,), "post_attention_layernorm": (width,)})
        shapes |= {f"{prefix}{part}_layer_scale.scale": (width,) for part in ("self_attn", "mlp")}
    shapes |= _layers("decoder.layers.", {"0.conv": (2 * width, width, 7), "14.conv": (1, width // 8, 3)})
    for stage, ratio in enumerate(ratios):
        size, upsample = width >> stage, f"decoder.layers.{3 * stage + 2}.conv"
        shapes |= {f"{upsample}.weight": (2 * size, size, 2 * ratio), f"{upsample}.bias": (size,)}
        residual = {"1.conv": (size // 2, size, 3), "3.conv": (size, size // 2, 1)}
        shapes |= _layers(f"decoder.layers.{3 * stage + 3}.block.", residual)
    config = {
        **{"model_type": "mimi", "sampling_rate": 24_000, "upsampling_ratios": ratios, "codebook_size": 2048},
        **{"num_hidden_layers": layers, "num_attention_heads": width // 64, "head_dim": 64, "norm_eps": 1e-5},
        **{"num_semantic_quantizers": 1, "sliding_window": 250, "rope_theta": 10_000},
    }
    _save(MIMI, _random(shapes), None, config=config)


def write_voice(tiny: bool) -> None:
    """The `reports` voice, and its drafter. It knows one word, and stops as soon as it may."""
    from foretell.tts import drafter, voice

    config = voice.VoiceConfig([WORD], most_words=32)
    config = replace(config, width=64, inner=64, layers=1) if tiny else config
    width, path = config.width, Path(VOICE)
    tensors = Blocks(width, config.inner, config.layers).state_dict()
    tensors |= _random({"embeddings": (config.start_token + 2, width), "head": (config.start_token, width)})
    tensors["embeddings"] *= width**0.5
    tensors["embeddings"][:, 0], tensors["head"][0, 0] = 6, 4
    Weights(voice.KIND, "", asdict(config), {}, tensors).save(path)

    layers = {
        "token": (width, width),
        "state": (width, width),
        "up": (4 * width, width),
        "down": (width, 2 * width),
    }
    settings = {"depth": 3, "thresholds": [3 * width**-0.5] * config.slots}
    model_id = fingerprint(voice.load_voice(VOICE, path)[0])
    weights = Weights(drafter.KIND, model_id, settings, {}, _random(_layers("", layers, bias=False)))
    weights.save(Path(f"{drafter.KIND}.safetensors"))


WRITERS = (write_whisper, write_parakeet, write_smolvlm, write_mimi, write_voice)
