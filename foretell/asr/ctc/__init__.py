"""CTC recognition with wav2vec2-family models: blocks for partials, and whole utterances for finals."""
