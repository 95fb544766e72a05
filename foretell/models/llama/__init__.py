"""The Llama family's forward pass: Llama, SmolLM2, Qwen2 and Qwen3, alone or in a multimodal model."""

from foretell.models.llama.config import LlamaConfig
from foretell.models.llama.decoder import Llama, LlamaState

__all__ = ["Llama", "LlamaConfig", "LlamaState"]
