"""Token ids to events: a decoder joined to the parser, with end tokens, stop strings and token accounting."""
