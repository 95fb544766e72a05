"""Whisper: its window, its guard, and its partial and final text."""
