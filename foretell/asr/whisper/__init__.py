"""Whisper as a recognizer. Start reading at `recognizer.py`; `transcribe.py` produces the finals."""
