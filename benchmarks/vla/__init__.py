"""Benchmarks of robot control."""
