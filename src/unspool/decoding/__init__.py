"""Token ids to text, with the rules of the model's own tokenizer."""
