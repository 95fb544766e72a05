"""Speech recognition with Whisper and CTC models: finding utterances, decoding them and timing words."""
