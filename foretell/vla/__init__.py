"""Policies that generate a robot's actions as tokens.

A `Session` (`session.py`) checks each observation and turns tokens into actions, within the robot's `Limits`
(`limits.py`). Between those, `PolicyRunner` (`runner.py`) prefills the `Policy`'s prompt and decodes a chunk.
"""
