"""Speech recognition against faster-whisper: `python -m benchmarks.asr --help`."""
