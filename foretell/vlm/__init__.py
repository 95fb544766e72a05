"""Answers about pictures: model families, prompts, caches and drafters."""
