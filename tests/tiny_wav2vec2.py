"""A wav2vec2-family checkpoint with random weights, written without any download."""

import json
from pathlib import Path

import torch
import transformers

LABELS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONIHSRDLUMWCFGYPBVK'XJQZ"]


def write_tiny_wav2vec2(folder, family="Wav2Vec2", **changes):
    """Returns the model as transformers runs it."""
    shape = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 192}
    config = getattr(transformers, f"{family}Config")(
        **shape, conv_dim=[32] * 7, num_conv_pos_embedding_groups=4, initializer_range=0.1, **changes
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = getattr(transformers, f"{family}ForCTC")(config).eval()
        for name, parameter in model.named_parameters():
            if name.endswith("bias") or "layer_norm" in name:
                parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    Path(folder, "vocab.json").write_text(json.dumps({label: number for number, label in enumerate(LABELS)}))
    return model
