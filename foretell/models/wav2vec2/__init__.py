"""The forward pass of wav2vec2 and HuBERT checkpoints with a CTC head, whole or in blocks."""
