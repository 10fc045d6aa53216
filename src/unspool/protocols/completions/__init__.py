"""OpenAI's Completions: raw prompts, and output that is all text."""
