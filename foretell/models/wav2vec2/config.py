"""A wav2vec2-family checkpoint's shape."""

import math
from dataclasses import dataclass

from foretell.api.errors import ModelError
from foretell.api.options import SAMPLE_RATE
from foretell.models.checkpoint import Checkpoint

MODEL_TYPES = ("wav2vec2", "hubert")


@dataclass(frozen=True)
class Wav2Vec2Config:
    prefix: str
    kernels: tuple[int, ...]
    strides: tuple[int, ...]
    group_norm: bool
    """Whether the first convolution is normalised over time. If not, each one is over its channels."""
    normalize: bool
    """Whether the samples are standardised first."""
    norm_first: bool
    width: int
    layers: int
    heads: int
    position_kernel: int
    position_groups: int
    eps: float

    @property
    def hop(self) -> int:
        """Samples between frames."""
        return math.prod(self.strides)

    @property
    def reach(self) -> int:
        """Samples that one frame hears."""
        return 1 + sum((kernel - 1) * math.prod(self.strides[:i]) for i, kernel in enumerate(self.kernels))

    def frames(self, samples: int) -> int:
        return max((samples - self.reach) // self.hop + 1, 0)

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Wav2Vec2Config":
        config, name = checkpoint.config, checkpoint.name
        if "lm_head.weight" not in checkpoint or not any(
            kind.endswith("ForCTC") for kind in config.get("architectures") or ["ForCTC"]
        ):
            raise ModelError(f"{name} has no CTC head: it was not fine-tuned for speech recognition")
        for feature in ("add_adapter", "adapter_attn_dim", "conv_pos_batch_norm"):
            if config.get(feature):
                raise ModelError(f"{name} sets {feature}, which is not supported")
        for key in ("hidden_act", "feat_extract_activation"):
            if config.get(key, "gelu") != "gelu":
                raise ModelError(f"{name} has a {key} of {config[key]!r}; only gelu is supported")
        preprocessor = {}
        if (checkpoint.folder / "preprocessor_config.json").exists():
            preprocessor = checkpoint.json("preprocessor_config.json")
        if preprocessor.get("sampling_rate", SAMPLE_RATE) != SAMPLE_RATE:
            raise ModelError(f"{name} hears {preprocessor['sampling_rate']} Hz; only 16 kHz is supported")
        try:
            return cls(
                prefix=f"{config['model_type']}.",
                kernels=tuple(config["conv_kernel"]),
                strides=tuple(config["conv_stride"]),
                group_norm=config["feat_extract_norm"] == "group",
                normalize=preprocessor.get("do_normalize", True),
                norm_first=config["do_stable_layer_norm"],
                width=config["hidden_size"],
                layers=config["num_hidden_layers"],
                heads=config["num_attention_heads"],
                position_kernel=config["num_conv_pos_embeddings"],
                position_groups=config["num_conv_pos_embedding_groups"],
                eps=config["layer_norm_eps"],
            )
        except KeyError as error:
            raise ModelError(f"config.json of {name} lacks {error}") from error
