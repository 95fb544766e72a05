"""One stream's life for each modality: inputs in, typed events out."""
