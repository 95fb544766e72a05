"""Foretell's own policy: a small convolutional network and decoder, trained from nothing."""
