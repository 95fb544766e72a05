"""Benchmarks of answers about pictures and video."""
