"""VLA-0-Smol: a SmolVLM that writes its actions as whole numbers in text."""
