"""Hybrid decoding: a light decoder drafts the whole text, and Whisper verifies and patches it."""
