"""Benchmarks of speech generation."""
