"""Benchmarks. Each compares its sides within one run."""
