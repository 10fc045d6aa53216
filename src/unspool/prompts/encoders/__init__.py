"""One encoder for each kind of tokenizer. Each reads a guarded spelling as text; see `prompts/encoder.py`."""
