"""Answers about pictures.

A picture is tiled into an `ImageInput` and encoded into `ImageEmbeddings` (`images.py`), which its model
family's chat template places in a `Prompt` (`family.py`). `Answerer.answer` prefills that and decodes.
"""
