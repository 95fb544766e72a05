"""The recipes of `foretell train`, by modality, and what they share. Nothing that serves imports this."""
