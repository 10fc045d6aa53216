"""Readers for the files that come with a model.

`sources` finds the files, and `configs` reads the settings in them. Then the reader for the tokenizer's own kind of
file returns its `DecodingRules` and adds to the settings, and the two make a `Vocabulary`.
"""
