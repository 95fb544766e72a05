"""Decoding of audio, pictures and video, resampling and subtitles. Nothing here imports torch."""
