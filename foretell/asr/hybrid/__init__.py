"""Hybrid decoding: a small non-autoregressive decoder drafts from Whisper's encoder, and Whisper verifies."""
