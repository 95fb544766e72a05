"""A Llama-family checkpoint's shape, and where in the checkpoint its decoder lies."""

from dataclasses import dataclass
from typing import Any

from foretell.api.errors import ModelError
from foretell.models.checkpoint import Checkpoint
from foretell.models.llama.rope import frequencies

FAMILIES = ("llama", "qwen2", "qwen3")

_PREFIXES = ("model.", "model.text_model.", "model.language_model.", "language_model.model.")
_HEADS = ("lm_head.weight", "language_model.lm_head.weight")


@dataclass(frozen=True)
class LlamaConfig:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    eps: float
    head_norms: bool
    """Whether each head's queries and keys have an RMS norm, as in Qwen3."""
    frequencies: tuple[float, ...]
    """Radians a position, for each pair of a head's columns."""
    context: int
    window: int | None
    """A sliding window, which changes nothing until a sequence outgrows it."""
    end_tokens: tuple[int, ...]
    prefix: str
    """Of the decoder's tensor names."""
    head: str
    """The name of the output head's tensor."""

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "LlamaConfig":
        config = checkpoint.config.get("text_config") or checkpoint.config
        _refuse_unsupported(checkpoint, config)
        prefix, head = _locate(checkpoint, config)
        try:
            width, heads = config["hidden_size"], config["num_attention_heads"]
            head_size = config.get("head_dim") or width // heads
            return cls(
                layers=config["num_hidden_layers"],
                width=width,
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_size=head_size,
                vocabulary=len(checkpoint[f"{prefix}embed_tokens.weight"]),
                eps=config.get("rms_norm_eps", 1e-6),
                head_norms=config["model_type"] == "qwen3",
                frequencies=frequencies(config, head_size, checkpoint.name),
                context=config["max_position_embeddings"],
                window=_window(config),
                end_tokens=_end_tokens(checkpoint, config),
                prefix=prefix,
                head=head,
            )
        except KeyError as error:
            raise ModelError(f"config.json of {checkpoint.name} lacks {error}") from error


def _refuse_unsupported(checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    name = checkpoint.name
    if config.get("model_type") not in FAMILIES:
        raise ModelError(
            f"the decoder of {name} has model_type {config.get('model_type')!r}; "
            f"supported are {', '.join(FAMILIES)}"
        )
    if quantised := checkpoint.config.get("quantization_config") or config.get("quantization_config"):
        method = quantised.get("quant_method", "an unnamed method")
        raise ModelError(f"{name} is quantised with {method}; use the checkpoint that it was made from")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ModelError(f"{name} has the activation {config['hidden_act']!r}; only silu is supported")


def _locate(checkpoint: Checkpoint, config: dict[str, Any]) -> tuple[str, str]:
    prefix = next((p for p in _PREFIXES if f"{p}embed_tokens.weight" in checkpoint), None)
    if prefix is None:
        raise ModelError(f"{checkpoint.name} has no embed_tokens.weight under any of {', '.join(_PREFIXES)}")
    head = next((name for name in _HEADS if name in checkpoint), None)
    if head is None and not (
        config.get("tie_word_embeddings") or checkpoint.config.get("tie_word_embeddings")
    ):
        raise ModelError(f"{checkpoint.name} has no lm_head.weight, and does not tie it to the embeddings")
    return prefix, head or f"{prefix}embed_tokens.weight"


def _window(config: dict[str, Any]) -> int | None:
    if kinds := config.get("layer_types"):
        slides = "sliding_attention" in kinds
    else:
        first = config.get("max_window_layers", 0)
        slides = config.get("use_sliding_window", False) and first < config["num_hidden_layers"]
    return config.get("sliding_window") if slides else None


def _end_tokens(checkpoint: Checkpoint, config: dict[str, Any]) -> tuple[int, ...]:
    ends = config.get("eos_token_id")
    if checkpoint.has("generation_config.json"):
        ends = checkpoint.json("generation_config.json").get("eos_token_id", ends)
    return (ends,) if isinstance(ends, int) else tuple(ends or ())
