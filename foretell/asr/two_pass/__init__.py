"""Two-pass recognition: Whisper writes partials and finds the language, and Parakeet writes the finals."""
