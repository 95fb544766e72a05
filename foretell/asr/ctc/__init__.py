"""CTC recognition with wav2vec2-family models: whole utterances, or blocks with label context."""
