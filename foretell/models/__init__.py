"""Checkpoints, the KV cache and forward passes."""
