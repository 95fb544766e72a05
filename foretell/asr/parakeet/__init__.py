"""NVIDIA's Parakeet models: a FastConformer encoder with a TDT or CTC head."""
