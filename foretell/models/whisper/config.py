"""A Whisper checkpoint's shape and special tokens."""

from dataclasses import dataclass

from foretell.api.errors import ModelError
from foretell.models.checkpoint import Checkpoint

_MULTILINGUAL_SIZE = 51865


@dataclass(frozen=True)
class WhisperConfig:
    multilingual: bool
    mel_bins: int
    width: int
    encoder_layers: int
    encoder_heads: int
    decoder_layers: int
    decoder_heads: int
    text_positions: int
    alignment_heads: tuple[tuple[int, int], ...]
    """(layer, head) of the cross-attention that follows the speech."""
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "WhisperConfig":
        config = checkpoint.config
        if config.get("model_type") != "whisper":
            raise ModelError(
                f"{checkpoint.name} is not a Whisper checkpoint in the layout of transformers "
                f"(its model_type is {config.get('model_type')!r})"
            )
        if (checkpoint.folder / "generation_config.json").exists():
            config = config | checkpoint.json("generation_config.json")
        try:
            layers, heads = config["decoder_layers"], config["decoder_attention_heads"]
            # Distilled checkpoints may list their teacher's heads. Whisper's own default is the upper half.
            aligned = [(layer, head) for layer, head in config.get("alignment_heads") or []]
            if not aligned or any(layer >= layers or head >= heads for layer, head in aligned):
                aligned = [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
            shape = tuple(checkpoint["model.encoder.conv1.weight"].shape)
            if (
                shape != (config["d_model"], config["num_mel_bins"], 3)
                or config["max_source_positions"] != 1500
            ):
                raise ModelError(
                    f"config.json of {checkpoint.name} does not match its weights or Whisper's window"
                )
            return cls(
                multilingual=config.get("is_multilingual", config["vocab_size"] >= _MULTILINGUAL_SIZE),
                mel_bins=config["num_mel_bins"],
                width=config["d_model"],
                encoder_layers=config["encoder_layers"],
                encoder_heads=config["encoder_attention_heads"],
                decoder_layers=layers,
                decoder_heads=heads,
                text_positions=config["max_target_positions"],
                alignment_heads=tuple(sorted(aligned)),
                suppressed=tuple(config.get("suppress_tokens") or ()),
                suppressed_first=tuple(config.get("begin_suppress_tokens") or ()),
            )
        except KeyError as error:
            raise ModelError(f"config.json of {checkpoint.name} lacks {error}") from error
