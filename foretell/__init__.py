"""Foretell: streaming inference that drafts several tokens and verifies them in one pass."""
