"""OpenVLA checkpoints and their LoRA adapters, with no remote code and no pickle."""
