"""The language model, with its vocabulary cut down to the action bins."""

from typing import Any

from torch import Tensor

from foretell.api.errors import ModelError
from foretell.kernels import Backend
from foretell.models.checkpoint import Checkpoint, InMemoryCheckpoint
from foretell.models.llama import Llama
from foretell.vla.actions import BINS
from foretell.vla.openvla.lazy import Lazy

EMBEDDINGS = "language_model.model.embed_tokens.weight"

_HEAD = "language_model.lm_head.weight"
# An observation takes about 290 rows, and at 7B a row is 512 KiB in 16 bits: 14 robots at once in 2 GiB.
_KV_ROWS = 4096
# transformers saves only what differs from these.
_DEFAULTS: dict[str, Any] = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}


def action_decoder(checkpoint: Checkpoint, backend: Backend) -> Llama:
    name, config = checkpoint.name, _DEFAULTS | (checkpoint.config.get("text_config") or {})
    rows, width = checkpoint[EMBEDDINGS].shape
    layers = sum(key.endswith(".input_layernorm.weight") for key in checkpoint.names())
    if (layers, width) != (config["num_hidden_layers"], config["hidden_size"]):
        raise ModelError(f"text_config of {name} does not describe its {layers} layers of width {width}")
    end = rows - checkpoint.config.get("pad_to_multiple_of", 64)
    if not BINS <= end <= rows:
        raise ModelError(f"the vocabulary of {name} has no room for {BINS} action bins before its padding")

    def read(key: str) -> Tensor:
        # The bins are the last tokens before the padding, with the highest value first.
        return checkpoint[key][end - BINS : end].flip(0) if key in (EMBEDDINGS, _HEAD) else checkpoint[key]

    names = (key for key in checkpoint.names() if key.startswith("language_model."))
    config["max_position_embeddings"] = min(config["max_position_embeddings"], _KV_ROWS)
    return Llama(
        InMemoryCheckpoint(name, config | {"eos_token_id": None}, Lazy(names, read)), backend, _KV_ROWS
    )
