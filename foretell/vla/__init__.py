"""Policies that generate a robot's actions as tokens.

A `Session` (`session.py`) checks each observation and turns tokens into actions. Between those,
`PolicyRunner` (`runner.py`) prefills the `Policy`'s prompt and decodes the chunk.
"""
