"""Speech generation: text in, codec tokens from the shared decoder, audio out."""
