"""Readers for the files that come with a model. Each tokenizer reader gives `Rules` and adds to the `Settings`."""
