"""Recipes for speech recognition: a drafter for Whisper, and a head for a CTC model."""
