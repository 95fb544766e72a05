"""Speculative decoding for every modality: draft a tree, verify it in one pass, accept a path, commit it.

`loop.py` is that step, and `engine.py` schedules it. A modality steers a `Generation` through a drafter
(`draft.py`), rules (`rules.py`) and a stop policy (`generation.py`).
"""
