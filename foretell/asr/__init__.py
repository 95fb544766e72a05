"""Speech recognition with Whisper: finding utterances, decoding them and timing their words."""
