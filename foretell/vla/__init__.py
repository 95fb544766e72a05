"""Policies that write a robot's actions as tokens."""
