"""Whisper's forward pass, for checkpoints in the layout of transformers."""
