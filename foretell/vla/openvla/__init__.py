"""OpenVLA checkpoints and their LoRA adapters, with no remote code and no pickle."""

from foretell.vla.openvla.loading import load_openvla

__all__ = ["load_openvla"]
