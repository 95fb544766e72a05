"""What the training recipes share: feature caches, the training loop and weight files."""
