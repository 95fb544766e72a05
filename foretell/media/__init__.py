"""Decoding of audio, resampling and subtitles. Nothing here imports torch."""
