"""Drafters that any modality can use."""
